// Packing a weight and its transpose from tiles on the stack, and masking a gradient.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "cpu/parallel.hpp"
#include "cpu/structured/backend.hpp"

namespace spmul::cpu {
namespace {

/// A row of a tile is a row of a block of metadata, and a tile fits the first-level cache.
constexpr int tile_size = 4 * metadata::block_groups;

struct Corner {
  std::int64_t batch, row, col;
};

/// What lies outside the weight is zero, and is not kept.
template <class T>
struct Tile {
  T values[tile_size][tile_size];
  std::uint8_t is_kept[tile_size][tile_size];
};

int inside(std::int64_t size, std::int64_t first) {
  return static_cast<int>(std::clamp<std::int64_t>(size - first, 0, tile_size));
}

/// With the strides as constants, the compiler makes vectors of the loop.
template <class From, class T, class Stride>
void read_line(const From* values, Stride value_stride, const std::uint8_t* mask, Stride mask_stride, int count,
               T* __restrict line, std::uint8_t* __restrict is_kept) {
  for (std::int64_t i = 0; i < count; ++i) {
    is_kept[i] = mask[i * mask_stride] != 0 ? 1 : 0;
    const auto bits = static_cast<BitsOf<From>>(bit_cast<BitsOf<From>>(values[i * value_stride]) & -is_kept[i]);
    if constexpr (std::is_same_v<From, T>) {
      line[i] = bit_cast<T>(bits);
    } else {
      line[i] = narrow<T>(bit_cast<From>(bits));
    }
  }
}

template <class From, class T>
void read_masked(const View& weight, const View& mask, Corner at, Tile<T>& tile) {
  const int cols = inside(weight.cols, at.col);
  for (int r = 0; r < inside(weight.rows, at.row) && cols > 0; ++r) {
    const auto read = [&](auto value_stride, auto mask_stride) {
      read_line(&weight.at<From>(at.batch, at.row + r, at.col), value_stride,
                &mask.at<std::uint8_t>(at.batch, at.row + r, at.col), mask_stride, cols, tile.values[r],
                tile.is_kept[r]);
    };
    constexpr std::integral_constant<int, 1> one;
    weight.col_stride == 1 && mask.col_stride == 1 ? read(one, one) : read(weight.col_stride, mask.col_stride);
  }
}

template <class T>
void read_packed(const TwoFour& source, Corner at, Tile<T>& tile) {
  const int cols = inside(source.cols, at.col);
  for (int r = 0; r < inside(source.rows, at.row); ++r) {
    for (int c = 0; c < cols; c += 4) {
      const auto [kept, nibble] = source.group<T, 4>(at.batch, at.row + r, (at.col + c) / 4);
      T* group = &tile.values[r][c];
      group[kept_position(Pattern::two_of_four, nibble, 0)] = kept[0];
      T& second = group[kept_position(Pattern::two_of_four, nibble, 1)];
      if (magnitude_key(second) == 0) second = kept[1];
    }
    for (int c = 0; c < tile_size; ++c) tile.is_kept[r][c] = magnitude_key(tile.values[r][c]) != 0 ? 1 : 0;
  }
}

/// Packs the tile's rows, or its columns, at a corner of `packed`. Returns whether a group keeps too many.
template <bool Transposes, class T>
bool pack_lines(const Tile<T>& tile, const TwoFour& packed, Corner at) {
  if (at.col >= packed.cols) return false;
  const auto element = [](const auto& matrix, int line, int i) {
    return Transposes ? matrix[i][line] : matrix[line][i];
  };
  const auto bytes = static_cast<std::size_t>(round_up(ceil_div(inside(packed.cols, at.col), 4) * 2 * sizeof(T), 16));
  bool is_overfull = false;
  for (int line = 0; line < tile_size; ++line) {
    T kept[tile_size / 2];
    std::uint64_t nibbles = 0;
#pragma GCC unroll 16
    for (int group = 0; group < metadata::block_groups; ++group) {
      std::uint32_t mask = 0;
      for (int i = 0; i < 4; ++i) mask |= element(tile.is_kept, line, 4 * group + i) << i;
      is_overfull |= has_too_many<4>(mask);
      const std::uint32_t nibble = nibble_of<4>(mask);
      nibbles |= std::uint64_t{nibble} << 4 * group;
      for (int slot = 0; slot < 2; ++slot) {
        kept[2 * group + slot] =
            element(tile.values, line, 4 * group + kept_position(Pattern::two_of_four, nibble, slot));
      }
    }
    if (packed.data == nullptr) continue;
    const std::int64_t row = at.row + line;
    if (row < packed.rows) std::memcpy(packed.values<T>(at.batch, row) + at.col / 2, kept, bytes);
    auto* words = reinterpret_cast<std::byte*>(packed.words(at.batch));
    for (int group = 0; group < metadata::block_groups; group += 4, nibbles >>= 16) {
      const auto quad = static_cast<std::uint16_t>(nibbles);
      std::memcpy(words + 4 * packed.word_of(row, at.col / 4 + group) + packed.shift_of(row, group) / 8, &quad,
                  sizeof(quad));
    }
  }
  return is_overfull;
}

template <class T>
int pack_tile(const TwoWayPacking& call, Corner at) {
  Tile<T> tile{};
  if (!call.mask.is_present()) {
    read_packed(call.source, at, tile);
  } else if (call.weight.type == Type::fp32) {
    read_masked<float>(call.weight, call.mask, at, tile);
  } else {
    read_masked<T>(call.weight, call.mask, at, tile);
  }
  const bool in_row = call.mask.is_present() && pack_lines<false>(tile, call.packed, at);
  const bool in_column = pack_lines<true>(tile, call.transposed, {at.batch, at.col, at.row});
  return (in_row ? SPMUL_OVERFULL_ROW : 0) | (in_column ? SPMUL_OVERFULL_COLUMN : 0);
}

void spoil(const TwoFour& packed) {
  for (std::int64_t batch = 0; batch < packed.batches && packed.data != nullptr; ++batch) {
    for (std::int64_t row = 0; row < packed.rows; ++row) spoil_row(packed, batch, row);
  }
}

template <class Bits>
void mask_row(const View& weight, const View& mask, const View& masked, std::int64_t batch, std::int64_t row) {
  const Bits* from = &weight.at<Bits>(batch, row, 0);
  const std::uint8_t* kept = &mask.at<std::uint8_t>(batch, row, 0);
  Bits* to = &masked.at<Bits>(batch, row, 0);
  const auto run = [&, cols = weight.cols](auto from_stride, auto kept_stride, auto to_stride) {
    for (std::int64_t i = 0; i < cols; ++i)
      to[i * to_stride] = from[i * from_stride] & (kept[i * kept_stride] != 0 ? ~0U : 0U);
  };
  constexpr std::integral_constant<int, 1> one;
  const bool is_contiguous = weight.col_stride == 1 && mask.col_stride == 1 && masked.col_stride == 1;
  is_contiguous ? run(one, one, one) : run(weight.col_stride, mask.col_stride, masked.col_stride);
}

}  // namespace

void pack_both_ways(const TwoWayPacking& call) {
  // The tiles cover the padding of both weights' metadata.
  constexpr int tiles_a_block = metadata::block_rows / tile_size;
  const std::int64_t down = call.packed.row_blocks() * tiles_a_block,
                     across = call.transposed.row_blocks() * tiles_a_block;
  const auto pack = call.packed.type == Type::fp32
                        ? pack_tile<float>
                        : (call.packed.type == Type::bf16 ? pack_tile<Bf16> : pack_tile<Fp16>);
  std::atomic<int> overfull{0};
  parallel_for(across == 0 ? 0 : call.packed.batches * down, [&](std::int64_t task, int) {
    int found = 0;
    for (std::int64_t i = 0; i < across; ++i)
      found |= pack(call, {task / down, task % down * tile_size, i * tile_size});
    overfull |= found;
  });
  *call.overfull = overfull;
  if ((overfull & SPMUL_OVERFULL_ROW) != 0) spoil(call.packed);
  if ((overfull & SPMUL_OVERFULL_COLUMN) != 0) spoil(call.transposed);
}

void apply_mask(const View& weight, const View& mask, const View& masked) {
  if (weight.is_empty()) return;
  const auto run = weight.type == Type::fp32 ? mask_row<std::uint32_t> : mask_row<std::uint16_t>;
  // Masking an element is about half the work of multiplying one.
  for_each_range(weight.batches * weight.rows, weight.cols / 2, [&](Range rows) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) run(weight, mask, masked, i / weight.rows, i % weight.rows);
  });
}

}  // namespace spmul::cpu
