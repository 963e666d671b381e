// The quantized format on the CPU: packing, expanding, and loading a window for the kernels.
// Dense data passes through a Run on the stack, so that the vector kernels see no strides and no ragged edges.
#include <algorithm>
#include <atomic>

#include "cpu/parallel.hpp"
#include "cpu/structured/backend.hpp"
#include "cpu/structured/window.hpp"

namespace spmul::cpu {
namespace {

constexpr int run_cols = Superblock::cols, run_groups = run_cols / 4;

struct Place {
  std::int64_t batch, row, col;
};

/// One row of a superblock, with its zeros. Scales are bits of the weight's type.
struct Run {
  std::int8_t levels[run_cols];
  std::uint16_t scales[4];
};

int cols_inside(const View& matrix, Place at) {
  return at.row < matrix.rows ? static_cast<int>(std::min<std::int64_t>(run_cols, matrix.cols - at.col)) : 0;
}

/// What lies outside the matrix reads as zero.
template <class T>
void read(const View& matrix, Place at, T (&run)[run_cols]) {
  const int count = cols_inside(matrix, at);
  std::fill(run + count, run + run_cols, T{});
  if (count == 0) return;
  const T* from = &matrix.at<T>(at.batch, at.row, at.col);
  if (matrix.has_contiguous_rows()) {
    std::copy_n(from, count, run);
  } else {
    for (int i = 0; i < count; ++i) run[i] = from[i * matrix.col_stride];
  }
}

template <class T>
void write(const View& matrix, Place at, const T (&run)[run_cols]) {
  const int count = cols_inside(matrix, at);
  T* to = &matrix.at<T>(at.batch, at.row, at.col);
  if (matrix.has_contiguous_rows()) {
    std::copy_n(run, count, to);
  } else {
    for (int i = 0; i < count; ++i) to[i * matrix.col_stride] = run[i];
  }
}

/// Calls visit(batch, first row) for each row of superblocks. Its words are contiguous, so one thread writes them.
template <class Visit>
void for_each_superblock_row(const View& matrix, const Visit& visit) {
  if (matrix.is_empty()) return;
  const std::int64_t down = ceil_div(matrix.rows, Superblock::rows);
  parallel_for(matrix.batches * down, [&](std::int64_t i, int) { visit(i / down, i % down * Superblock::rows); });
}

template <class Visit>
void for_each_run(const View& matrix, const Visit& visit) {
  for_each_superblock_row(matrix, [&](std::int64_t batch, std::int64_t first) {
    for (std::int64_t row = first; row < std::min(first + Superblock::rows, matrix.rows); ++row) {
      for (std::int64_t col = 0; col < matrix.cols; col += run_cols) visit(Place{batch, row, col});
    }
  });
}

/// Writes every superblock, padding too. fill(place, run) finds the run as it left it for the row's previous
/// superblock.
template <class Fill>
void pack_runs(const View& matrix, const Quantized& packed, const Fill& fill) {
  const Superblock layout = packed.layout();
  for_each_superblock_row(matrix, [&](std::int64_t batch, std::int64_t first) {
    std::fill_n(packed.superblock_at(batch, first, 0), packed.superblocks_across() * layout.words(), 0);
    Run run{};
    for (int row = 0; row < Superblock::rows; ++row) {
      for (std::int64_t col = 0; col < packed.cols; col += run_cols) {
        fill(Place{batch, first + row, col}, run);
        std::uint32_t* superblock = packed.superblock_at(batch, first, col);
        for (int group = 0; group < run_groups; ++group) {
          const std::int8_t* levels = run.levels + 4 * group;
          LevelGroup{superblock, layout, row, group}.write({levels[0], levels[1], levels[2], levels[3]},
                                                           run.scales[group * layout.scales / run_groups]);
        }
      }
    }
  });
}

Run unpack_run(const Quantized& packed, Place at) {
  Run run{};
  for (LevelGroup stored = packed.levels_at(at.batch, at.row, at.col); stored.group < run_groups; ++stored.group) {
    for (int slot = 0; slot < 2; ++slot) {
      run.levels[4 * stored.group + kept_position(Pattern::two_of_four, stored.nibble(), slot)] = stored.level(slot);
    }
    run.scales[stored.group * stored.layout.scales / run_groups] = stored.scale<std::uint16_t>();
  }
  return run;
}

/// Calls visit(index, first column, columns) for each scale of a run.
template <class Visit>
void for_each_scale(const Quantized& packed, const Visit& visit) {
  const int cols = std::min(packed.scale_cols, run_cols);
  for (int index = 0; index < packed.layout().scales; ++index) visit(index, index * cols, cols);
}

float as_float(std::uint16_t scale, const Quantized& packed) {
  return packed.visit_elements([&]<class T, int>() { return widen<float>(bit_cast<T>(scale)); });
}

}  // namespace

void compress(const View& weight, const Quantized& packed) {
  const LevelKernels kernels = kernels_of(instruction_set()).levels(packed.type);
  pack_runs(weight, packed, [&](Place at, Run& run) {
    std::uint16_t values[run_cols], later[run_cols];
    read(weight, at, values);
    for_each_scale(packed, [&](int index, int first, int cols) {
      if (at.col % packed.scale_cols == 0) {
        std::uint32_t largest = kernels.largest_key(values + first, cols);
        const std::int64_t end = std::min(at.col + packed.scale_cols, packed.cols);
        for (std::int64_t col = at.col + run_cols; col < end; col += run_cols) {
          read(weight, {at.batch, at.row, col}, later);
          largest = std::max(largest, kernels.largest_key(later, run_cols));
        }
        run.scales[index] =
            packed.visit_elements([&]<class T, int>() { return scale_for<T>(largest, packed.bits).bits; });
      }
      kernels.from_values(values + first, as_float(run.scales[index], packed), packed.bits, run.levels + first, cols);
    });
  });
}

void to_dense(const Quantized& packed, const View& weight) {
  const LevelKernels kernels = kernels_of(instruction_set()).levels(packed.type);
  for_each_run(weight, [&](Place at) {
    const Run run = unpack_run(packed, at);
    std::uint16_t values[run_cols];
    for_each_scale(packed, [&](int index, int first, int cols) {
      kernels.to_values(run.levels + first, as_float(run.scales[index], packed), values + first, cols);
    });
    write(weight, at, values);
  });
}

void from_levels(const View& levels, const View& scales, const Quantized& packed) {
  pack_runs(levels, packed, [&](Place at, Run& run) {
    read(levels, at, run.levels);
    for_each_scale(packed, [&](int index, int first, int) {
      const std::int64_t col = (at.col + first) / packed.scale_cols;
      const bool is_inside = at.row < scales.rows && col < scales.cols;
      run.scales[index] = is_inside ? scales.at<std::uint16_t>(at.batch, at.row, col) : 0;
    });
  });
}

void to_levels(const Quantized& packed, const View& levels, const View& scales) {
  for_each_run(levels, [&](Place at) {
    const Run run = unpack_run(packed, at);
    write(levels, at, run.levels);
    for_each_scale(packed, [&](int index, int first, int) {
      const std::int64_t col = (at.col + first) / packed.scale_cols;
      if (col < scales.cols) scales.at<std::uint16_t>(at.batch, at.row, col) = run.scales[index];
    });
  });
}

bool fit_four_bits(const View& levels) {
  std::atomic<bool> fit = true;
  for_each_run(levels, [&](Place at) {
    std::uint8_t run[run_cols], any = 0;
    read(levels, at, run);
    for (const std::uint8_t level : run) any |= static_cast<std::uint8_t>(level + 8);  // -8..7 becomes 0..15.
    if (any > 15) fit = false;
  });
  return fit;
}

OwnKernels own_kernels(const Quantized& weight) {
  OwnKernels own;
  if (const auto narrow = kernels_of(instruction_set()).narrow_levels) own.in_floats = narrow(weight);
#if SPMUL_X86
  if (dot_kernel(weight.type) != nullptr) {
    if (weight.bits == 4 && weight.layout().scales == 1) {
      own.in_dots = avx512::table_kernel;
      if (__builtin_cpu_supports("avx512vbmi")) own.in_amx = avx512::amx_table_kernel;
    }
    own.panels = weight.bits == 4 ? &avx512::four_bit_panels : &avx512::eight_bit_panels;
  }
#endif
  return own;
}

void Window::load(const Quantized& weight, int feature, std::int64_t col) {
  constexpr int block_words = col_multiple / 2 / word_values;
  here_ = next_ = {reinterpret_cast<const std::byte*>(unpacked_), nullptr, std::min(rows, tile_.features - feature)};
  row_bytes_ = sizeof(unpacked_[0]);
  const auto unpack = kernels_of(instruction_set()).levels(weight.type).unpack;
  const Superblock layout = weight.layout();
  const std::int64_t weight_row = tile_.first_feature + feature;
  const auto first_row = static_cast<int>(weight_row % Superblock::rows);
  const int blocks = ceil_div(cols_from(col), col_multiple);
  for (std::ptrdiff_t block = 0; block < blocks; ++block, col += col_multiple) {
    const std::uint32_t* superblock = weight.superblock_at(tile_.batch, weight_row, col);
    const auto first_group = static_cast<int>(col % Superblock::cols / 4);
    unpack(superblock, layout, first_row, first_group, unpacked_[0] + block * col_multiple / 2,
           std::ssize(unpacked_[0]));
    // These words have the window's form already. 64 columns have every other one, pair after pair.
    const std::uint32_t* words = superblock + layout.nibble(first_row, first_group).word;
    for (auto& pair : positions_) {
      for (int word = 0; word < block_words; ++word, words += 2) pair[block * block_words + word] = *words;
    }
  }
  pad_positions(blocks * block_words);
}

}  // namespace spmul::cpu
