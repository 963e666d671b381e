// The product for many tokens, which is bound by arithmetic. It skips the zeros, and so does half the work of dense.
//
// A lane is a token. A panel of x is transposed so that each of its columns is a few whole vectors, and it stays in
// L1. Each kept value is broadcast, and its position becomes the address of the column that it multiplies:
//
//   for each panel of x                 16 KiB
//     for each window of the tile       the weight is read here, once
//       for each few rows               enough to keep 8 sums in flight
//         for each kept value           sums[row][:] += value * panel[position][:]
#pragma once

#include "cpu/simd/epilogue.hpp"

namespace spmul::cpu::SPMUL_TARGET {

namespace wide {

inline constexpr int panel_vectors = 16384 / sizeof(Floats);
inline constexpr int most_vectors = std::min(8, panel_vectors / Window::col_multiple);
inline constexpr int most_cols = 256;

/// The rows that are multiplied together. Two multiply-add units, four cycles deep, need 8 independent sums.
constexpr int rows_for(int vectors) {
  return static_cast<int>(std::bit_floor(std::min(4U, registers * 3U / 4 / vectors)));
}

/// Four neighbouring rows of a window.
struct Rows {
  const float* values[4];
  const std::byte* positions;  ///< The first row's. Each word has 16 bits of it.
};

/// Values are widened in whole vectors, and multiplied in whole words of positions.
inline constexpr int step = std::max(lanes, Window::word_values), step_cols = 2 * Window::word_values;

/// A row's kept values as floats, on to a whole step. They are copied to `widened` only if need be.
template <class T>
const float* floats_of(const Window& window, int row, float* widened) {
  const int kept = window.kept();
  const auto* values = reinterpret_cast<const T*>(window.values(row));
  T padded[most_cols / 2];
  if (kept % step != 0) {
    copy_padded(values, 1, kept, padded, round_up(kept, step));
    values = padded;
  } else if constexpr (std::is_same_v<T, float>) {
    return values;
  }
  for (int i = 0; i < round_up(kept, step); i += lanes) store(widened + i, load_floats(values + i));
  return widened;
}

/// Hides how an address was made. Intel's cores split a multiply-add whose address has an index into two operations.
inline const Floats* in_one_register(const Floats* address) {
  asm("" : "+r"(address));
  return address;
}

/// The bytes from a group's first column to that of the word's kept value `index`.
template <std::uint32_t ColBytes>
[[gnu::always_inline]] inline std::uint32_t offset_of(std::uint32_t positions, int index) {
  if constexpr (std::has_single_bit(ColBytes)) {
    return std::rotr(positions, 2 * index - std::countr_zero(ColBytes)) & 3 * ColBytes;
  } else {
    return (positions >> 2 * index & 3) * ColBytes;
  }
}

/// Loads bound this loop, so the addresses are worked out in the idle integer units, and not stored.
/// A panel's int8 products sum to at most 2^21, so they are exact in fp32.
template <int Vectors>
void multiply_rows(const Rows& rows, int first, int kept, const Floats* panel, bool is_integer, std::uint32_t* totals) {
  constexpr int count = rows_for(Vectors);
  const std::byte* words = rows.positions + first * Window::pair_bytes;
  const float* values[count];
  std::copy_n(rows.values + first, count, values);
  Floats sums[count][Vectors]{};
#pragma GCC unroll 1
  for (std::ptrdiff_t at = 0; at < kept; at += Window::word_values, words += 4, panel += step_cols * Vectors) {
    std::uint32_t positions[count];
#pragma GCC unroll 4
    for (int r = 0; r < count; ++r) positions[r] = load<std::uint16_t>(words + r * Window::pair_bytes);
#pragma GCC unroll 8
    for (int i = 0; i < Window::word_values; ++i) {
#pragma GCC unroll 4
      for (int r = 0; r < count; ++r) {
        const Floats value = splat(values[r][at + i]);
        const auto* moved =
            reinterpret_cast<const std::byte*>(panel) + offset_of<Vectors * sizeof(Floats)>(positions[r], i);
        const Floats* col = in_one_register(reinterpret_cast<const Floats*>(moved)) + i / 2 * 4 * Vectors;
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(value, col[v], sums[r][v]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < count * Vectors; ++i, totals += lanes) {
    const Floats sum = sums[i / Vectors][i % Vectors];
    store(totals, is_integer ? load<Words>(totals) + to_words(sum) : as_words(load<Floats>(totals) + sum));
  }
}

template <int... Fewer>
constexpr auto loops(std::integer_sequence<int, Fewer...>) {
  return std::array{multiply_rows<Fewer + 1>...};
}
inline constexpr auto by_vectors = loops(std::make_integer_sequence<int, most_vectors>{});

/// Fills panel[col][vector], with zeros past the last token and on to a whole step of columns.
template <class T>
[[gnu::noinline]] void stage(const View& x, const Tile& tile, std::int64_t first_col, int cols, Floats* panel) {
  const int vectors = ceil_div(tile.tokens, lanes);
  const bool is_along_tokens = x.row_stride == 1;  // As in spmul_matmul.
  for (int v = 0; v < vectors; ++v) {
    const int tokens = tile.tokens - v * lanes;
    for (int col = 0; col < round_up(cols, step_cols); col += lanes) {
      const T* corner = &x.at<T>(tile.batch, tile.first_token + v * lanes, first_col + col);
      const auto [runs, length] = is_along_tokens ? std::pair(cols - col, tokens) : std::pair(tokens, cols - col);
      const auto [across, along] =
          is_along_tokens ? std::pair(x.col_stride, x.row_stride) : std::pair(x.row_stride, x.col_stride);
      Words square[lanes];
      if (runs >= lanes && length >= lanes && along == 1) {
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) square[i] = as_words(load_floats(corner + i * across));
      } else {
#pragma GCC unroll 1
        for (int i = 0; i < lanes; ++i) {
          T padded[lanes];
          square[i] =
              i < runs ? as_words(load_floats(contiguous(corner + i * across, along, length, padded))) : Words{};
        }
      }
      if (!is_along_tokens) transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) panel[(col + i) * vectors + v] = as_floats(square[i]);
    }
  }
}

template <class T>
void multiply(const Product& product, const Tile& tile) {
  Floats panel[panel_vectors];
  Sums sums(tile, Sums::Along::tokens);

  const int vectors = ceil_div(tile.tokens, lanes), together = rows_for(vectors);
  const int depth = std::min(most_cols, panel_vectors / vectors / Window::col_multiple * Window::col_multiple);
  Window window(product.weight, tile, depth);
  for (std::int64_t col = 0; col < product.weight.cols; col += depth) {
    stage<T>(product.x, tile, col, window.cols_from(col), panel);
    for (int feature = 0; feature < tile.features; feature += Window::rows) {
      window.move_to(feature, col);
      window.prefetch_next_positions(1);
      for (int first = 0; first < window.rows_inside(); first += 4) {
        alignas(64) float widened[4][most_cols / 2];
        Rows rows{.positions =
                      reinterpret_cast<const std::byte*>(window.positions(first)) + Window::first_bit(first) / 8};
        for (int i = 0; i < 4; ++i) {
          // The hardware does not follow so many short runs. An unaligned one starts in a line of the panel before.
          const std::byte* coming = window.values(first + i + 8);
          for (int end = depth / 2 * sizeof(T); end > 0; end -= 64) prefetch<Cache::first>(coming, end - 1);
          rows.values[i] = floats_of<T>(window, first + i, widened[i]);
        }
        for (int i = 0; i < 4; i += together) {
          by_vectors[vectors - 1](rows, i, window.kept(), panel, std::is_integral_v<T>,
                                  sums.at(0, feature + first + i));
        }
      }
    }
  }
  sums.finish(product);
}

}  // namespace wide

inline TileKernel wide_kernel(Type type) {
  return visit_weight_type(
      type, []<class T>() { return TileKernel{"wide in fp32", wide::multiply<T>, wide::most_vectors * lanes, lanes}; });
}

}  // namespace spmul::cpu::SPMUL_TARGET
