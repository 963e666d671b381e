// A weight is copied to the stack a block at a time, so that the group kernels see no strides and no ragged edges.
#include "cpu/structured/formats/two_four.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "cpu/parallel.hpp"
#include "cpu/structured/formats/quantized.hpp"
#include "cpu/structured/kernels.hpp"

namespace spmul::cpu {
namespace {

constexpr int block_rows = 32, block_bytes = 1024;
constexpr int most_groups = block_bytes / 4;
constexpr int quad = 4;  // The groups of a row whose nibbles lie together in every type's metadata.

struct Block {
  std::int64_t batch, row, col;
  int rows, cols;  ///< Those inside the weight.

  [[nodiscard]] int groups(Pattern pattern) const { return ceil_div(cols, group_size_of(pattern)); }
};

/// Visits the blocks of a weight's first `rows` rows, which may reach into the metadata's padding.
template <class Visit>
void for_each_block(const View& weight, std::int64_t rows, const Visit& visit) {
  constexpr int blocks_a_task = 8;
  const int block_cols = block_bytes / size_of(weight.type);
  const std::int64_t across = ceil_div(weight.cols, block_cols), down = ceil_div(rows, block_rows);
  const std::int64_t blocks = weight.batches * down * across;
  parallel_for(ceil_div(blocks, blocks_a_task), [&](std::int64_t task, int) {
    for (std::int64_t i = task * blocks_a_task; i < std::min(blocks, (task + 1) * blocks_a_task); ++i) {
      const std::int64_t row = i / across % down * block_rows, col = i % across * block_cols;
      visit(Block{i / across / down, row, col,
                  static_cast<int>(std::clamp<std::int64_t>(weight.rows - row, 0, block_rows)),
                  static_cast<int>(std::min<std::int64_t>(weight.cols - col, block_cols))});
    }
  });
}

/// A block's elements, row-major, with zeros up to the multiple of 4 x 64 that prune_tile may read.
class Buffer {
 public:
  /// A cache line more than a row, so that a column does not fall into a few cache sets.
  static constexpr int stride = block_bytes + 64;

  std::byte* operator[](int row) { return bytes_[row]; }

  void read(const View& weight, const Block& block) {
    for_each_run(weight, block, [](std::byte* own, std::byte* far, auto bytes) { std::memcpy(own, far, bytes); });
    const std::size_t size = size_of(weight.type), filled = block.cols * size, whole = round_up(block.cols, 64) * size;
    for (int r = 0; r < round_up(block.rows, 4); ++r) {
      std::fill(bytes_[r] + (r < block.rows ? filled : 0), bytes_[r] + whole, std::byte{0});
    }
  }

  void write(const View& weight, const Block& block) {
    for_each_run(weight, block, [](std::byte* own, std::byte* far, auto bytes) { std::memcpy(far, own, bytes); });
  }

 private:
  template <class Copy>
  void for_each_run(const View& weight, const Block& block, Copy copy) {
    const std::int64_t size = size_of(weight.type);
    const std::int64_t down = weight.row_stride * size, across = weight.col_stride * size;
    std::byte* corner = static_cast<std::byte*>(weight.data) + weight.offset(block.batch, block.row, block.col) * size;
    const auto by_element = [=, this]<int Size>(std::integral_constant<int, Size> bytes) {
      // Columns outermost suit a transposed weight, and cost other strides little.
      for (std::int64_t c = 0; c < block.cols; ++c) {
        for (int r = 0; r < block.rows; ++r) copy(bytes_[r] + c * Size, corner + r * down + c * across, bytes);
      }
    };
    if (weight.has_contiguous_rows()) {
      for (int r = 0; r < block.rows; ++r) copy(bytes_[r], corner + r * down, block.cols * size);
    } else if (size == 1) {
      by_element(std::integral_constant<int, 1>{});
    } else if (size == 2) {
      by_element(std::integral_constant<int, 2>{});
    } else {
      by_element(std::integral_constant<int, 4>{});
    }
  }

  alignas(64) std::byte bytes_[block_rows][stride];
};

GroupKernels group_kernels(Type type, Pattern pattern) { return kernels_of(instruction_set()).groups(type, pattern); }

/// Calls visit(group, bits) for each quad of `groups` groups of a block's row; `bits` points at its 16 bits.
template <class Visit>
void for_each_quad(const PackedView& packed, const Block& block, int r, int groups, Visit visit) {
  const std::int64_t row = block.row + r, first = block.col / packed.group_size();
  auto* words = reinterpret_cast<std::byte*>(packed.words(block.batch));
  const std::int64_t block_stride = 4 * packed.block_start(0, 1);
  for (int start = 0; start < metadata::block_groups; start += quad) {
    std::byte* bits = words + 4 * packed.word_of(row, first + start) + packed.shift_of(row, start) / 8;
    for (int group = start; group < groups; group += metadata::block_groups, bits += block_stride) visit(group, bits);
  }
}

std::byte* kept_values(const PackedView& packed, const Block& block, int r) {
  return packed.values(block.batch, block.row + r) + block.col / 2 * size_of(packed.type);
}

}  // namespace

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method) {
  const GroupKernels kernels = group_kernels(weight.type, pattern);
  for_each_block(weight, weight.rows, [&](const Block& block) {
    Buffer buffer;
    buffer.read(weight, block);
    if (method == PruneMethod::tile) {
      for (int r = 0; r < block.rows; r += group_size_of(pattern)) {
        kernels.prune_tile(buffer[r], Buffer::stride / size_of(weight.type), block.groups(pattern));
      }
    } else {
      for (int r = 0; r < block.rows; ++r) kernels.prune_strip(buffer[r], block.groups(pattern));
    }
    buffer.write(pruned, block);
  });
}

std::int64_t first_bad_group(const View& weight, Pattern pattern) {
  const GroupKernels kernels = group_kernels(weight.type, pattern);
  constexpr std::int64_t none = std::numeric_limits<std::int64_t>::max();
  std::atomic<std::int64_t> first = none;
  for_each_block(weight, weight.rows, [&](const Block& block) {
    const std::int64_t corner = (block.batch * weight.rows + block.row) * weight.cols + block.col;
    if (corner > first) return;
    Buffer buffer;
    buffer.read(weight, block);
    for (int r = 0; r < block.rows; ++r) {
      const std::int64_t group = kernels.first_bad(buffer[r], block.groups(pattern));
      if (group == block.groups(pattern)) continue;
      const std::int64_t found = corner + r * weight.cols + group * group_size_of(pattern);
      for (std::int64_t seen = first; found < seen && !first.compare_exchange_weak(seen, found);) {
      }
      return;
    }
  });
  return first == none ? no_bad_group : first.load();
}

void compress(const View& weight, const PackedView& packed) {
  if (packed.is_quantized()) return quantize(weight, packed);
  const GroupKernels kernels = group_kernels(weight.type, packed.pattern);
  const std::int64_t kept_bytes = packed.kept() * size_of(packed.type);
  for_each_block(weight, packed.row_blocks() * metadata::block_rows, [&](const Block& block) {
    Buffer buffer;
    if (block.rows > 0) buffer.read(weight, block);
    const int groups = block.groups(packed.pattern), padded_groups = round_up(groups, metadata::block_groups);
    for (int r = 0; r < block_rows; ++r) {
      std::uint8_t nibbles[most_groups];
      std::fill_n(nibbles, most_groups, metadata::padding_word & 0xF);
      if (r < block.rows) {
        kernels.compress(buffer[r], kept_values(packed, block, r), nibbles, groups);
        if (block.col + block.cols == weight.cols) {
          std::byte* values = packed.values(block.batch, block.row + r);
          std::fill(values + kept_bytes, values + packed.row_bytes(), std::byte{0});
        }
      }
      for_each_quad(packed, block, r, padded_groups, [&](int group, std::byte* bits) {
        const std::uint8_t* n = nibbles + group;
        const auto joined = static_cast<std::uint16_t>(n[0] | n[1] << 4 | n[2] << 8 | n[3] << 12);
        std::memcpy(bits, &joined, sizeof(joined));
      });
    }
  });
}

void to_dense(const PackedView& packed, const View& weight) {
  if (packed.is_quantized()) return dequantize(packed, weight);
  const GroupKernels kernels = group_kernels(weight.type, packed.pattern);
  for_each_block(weight, weight.rows, [&](const Block& block) {
    Buffer buffer;
    const int groups = block.groups(packed.pattern);
    for (int r = 0; r < block.rows; ++r) {
      std::uint8_t nibbles[most_groups];
      for_each_quad(packed, block, r, groups, [&](int group, const std::byte* bits) {
        std::uint16_t joined = 0;
        std::memcpy(&joined, bits, sizeof(joined));
        for (int i = 0; i < quad; ++i) nibbles[group + i] = joined >> (4 * i) & 0xF;
      });
      kernels.expand(kept_values(packed, block, r), nibbles, buffer[r], groups);
    }
    buffer.write(weight, block);
  });
}

}  // namespace spmul::cpu
