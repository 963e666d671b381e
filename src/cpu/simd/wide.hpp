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

/// A row's kept values within a panel, and the bytes from the panel's start to their columns.
struct alignas(64) Row {
  float values[most_cols / 2];
  std::uint32_t offsets[most_cols / 2];
};

/// Values are unpacked in whole vectors and whole words of positions.
inline constexpr int step = std::max(lanes, Window::word_values);

template <class T>
void unpack(const Window& window, int index, std::uint32_t col_bytes, Row& row) {
  const int kept = window.kept();
  const auto* values = reinterpret_cast<const T*>(window.values(index));
  const std::uint32_t* words = window.positions(index);
  T padded[most_cols / 2];
  if (kept % step != 0) {
    copy_padded(values, 1, kept, padded, round_up(kept, step));
    values = padded;
  }
  static constexpr auto word_of_lane = [] {
    std::array<std::uint32_t, lanes> indices{};
    for (int lane = 0; lane < lanes; ++lane) indices[lane] = lane / Window::word_values;
    return indices;
  }();
  const Words shifts = 2 * (lane_numbers() % Window::word_values) + Window::first_bit(index);
  Words groups = lane_numbers() / 2 * 4 * col_bytes;
  for (std::size_t first = 0; first < static_cast<std::size_t>(kept); first += step) {
#pragma GCC unroll 2
    for (std::size_t i = 0; i < step; i += lanes, groups += 2 * lanes * col_bytes) {
      const Words bits = gather_words(words + first / Window::word_values, word_of_lane.data());
      store(row.values + first + i, load_floats(values + first + i));
      store(row.offsets + first + i, groups + (bits >> 2 * i >> shifts & 3) * col_bytes);
    }
  }
}

/// Hides how an address was made. Intel's cores split a multiply-add whose address has an index into two operations.
inline const Floats* in_one_register(const Floats* address) {
  asm("" : "+r"(address));
  return address;
}

/// A panel's int8 products sum to at most 2^21, so they are exact in fp32.
template <int Vectors>
void multiply_rows(const Row* rows, int kept, const Floats* panel, bool is_integer, std::uint32_t* totals) {
  constexpr int count = rows_for(Vectors);
  const auto* bytes = reinterpret_cast<const std::byte*>(panel);
  Floats sums[count][Vectors]{};
#pragma GCC unroll 2
  for (int i = 0; i < kept; ++i) {
#pragma GCC unroll 4
    for (int r = 0; r < count; ++r) {
      const Floats value = splat(rows[r].values[i]);
      const Floats* col = in_one_register(reinterpret_cast<const Floats*>(bytes + rows[r].offsets[i]));
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(value, col[v], sums[r][v]);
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

/// Fills panel[col][vector], with zeros past the last token and up to a whole vector of columns.
template <class T>
[[gnu::noinline]] void stage(const View& x, const Tile& tile, std::int64_t first_col, int cols, Floats* panel) {
  const int vectors = ceil_div(tile.tokens, lanes);
  const bool is_along_tokens = x.row_stride == 1;  // As in spmul_matmul.
  for (int v = 0; v < vectors; ++v) {
    const int tokens = tile.tokens - v * lanes;
    for (int col = 0; col < cols; col += lanes) {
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
        Row rows[4];
        for (int i = 0; i < 4; ++i) {
          // The hardware does not follow so many short runs. An unaligned one starts in a line of the panel before.
          const std::byte* coming = window.values(first + i + 8);
          for (int end = depth / 2 * sizeof(T); end > 0; end -= 64) prefetch<Cache::first>(coming, end - 1);
          unpack<T>(window, first + i, vectors * sizeof(Floats), rows[i]);
        }
        for (int i = 0; i < 4; i += together) {
          by_vectors[vectors - 1](rows + i, window.kept(), panel, std::is_integral_v<T>,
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
