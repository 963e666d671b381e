// The product for many tokens in bf16 and int8, where the processor multiplies those without widening them.
//
// A lane is a row of the weight, so x needs no transposing and no sum crosses lanes:
//
//   for each stretch of columns         x is copied to 64 KiB, which the second-level cache holds
//     for each 32 rows of the tile
//       for each panel of the stretch   the weight is read here, once, into 16 KiB of the first-level cache
//         for each few tokens           the next panel is prefetched meanwhile
#pragma once

#include "cpu/simd/panels_in_place.hpp"

namespace spmul::cpu::avx512::panels {

inline constexpr int x_lines = 65536 / sizeof(Line);
inline constexpr int most_tokens = x_lines / panel_lines * amx::rows;

/// A whole line of an x whose tokens are contiguous, as in spmul_matmul.
template <class T>
void transpose_line(const T* corner, std::int64_t col_stride, Line& line) {
  constexpr int word_cols = 4 / sizeof(T);
#pragma GCC unroll 16
  for (int word = 0; word < lanes; ++word) {
    line[word] = Words{};
    for (int i = 0; i < word_cols; ++i, corner += col_stride)
      line[word] |= load_extended(reinterpret_cast<const BitsOf<T>*>(corner)) << 32 / word_cols * i;
  }
  transpose(line);
}

/// Fills staged[token / 16][line], with zeros past the last token and column. Returns whether all of it is finite.
template <class Dot>
[[gnu::noinline]] bool stage(const View& x, const Tile& tile, std::int64_t first_col, int cols, Line* staged) {
  using T = typename Dot::Staged;
  constexpr int width = line_cols<Dot>;
  const int lines = ceil_div(cols, width);
  const std::int64_t down = x.row_stride, across = x.col_stride;
  __m512i largest{};
  const auto put = [&](Words run, Words& to) {
    to = run ^ Dot::x_offset;
    if constexpr (std::is_same_v<T, Bf16>) largest = _mm512_max_epu16(largest, raw(run & 0x7FFF7FFF));
  };
  for (int token = 0; token < tile.tokens; token += amx::rows, staged += lines) {
    const T* corner = &x.at<T>(tile.batch, tile.first_token + token, first_col);
    const int tokens = std::min(amx::rows, tile.tokens - token);
    const int transposed = down == 1 && tokens == amx::rows ? cols / width : 0;
    for (int line = 0; line < transposed; ++line) {
      Line square;
      transpose_line(corner + line * width * across, across, square);
      for (int t = 0; t < amx::rows; ++t) put(square[t], staged[line][t]);
    }
    for (int t = 0; t < amx::rows; ++t) {
      int line = transposed;
      if (t < tokens && across == 1) {
        for (; line < cols / width; ++line) put(load<Words>(corner + t * down + line * width), staged[line][t]);
      }
      for (; line < lines; ++line) {
        T padded[width]{};
        if (t < tokens)
          copy_padded(corner + t * down + line * width * across, across, cols - line * width, padded, width);
        put(load<Words>(padded), staged[line][t]);
      }
    }
  }
  return _mm512_cmpgt_epu16_mask(largest, _mm512_set1_epi16(Bf16::largest_finite)) == 0;
}

/// Also adds to `offsets` the share that staging's offset will have in each row's sums.
template <class Method, class Reader>
[[gnu::noinline]] void read_panel(const Reader reader, Panel& panel, Words* offsets) {
  using Dot = typename Reader::Dot;
  reader.for_each_step([&](int below, int step, Words values, Words positions) __attribute__((always_inline)) {
    Method::prepare(values, positions, panel[below][step]);
    if constexpr (Dot::x_offset != 0) offsets[below] = Dot::dot(offsets[below], Words{} + Dot::x_offset, values);
  });
}

template <class Reader, bool HasAmx>
[[gnu::noinline]] void multiply(const Product& product, const Tile& tile) {
  using Dot = typename Reader::Dot;
  constexpr int panel_cols = panel_lines * line_cols<Dot>;
  const PackedView& weight = product.weight;
  Line x[x_lines];
  Panel panel;
  Words offsets[Tile::most_sums / amx::rows / lanes];
  Sums sums(tile, Sums::Along::features);
  std::fill(sums.at(tile.tokens, 0), sums.at(round_up(tile.tokens, amx::rows), 0), 0);
  std::fill_n(offsets, sums.stride() / lanes, Words{});
  std::optional<amx::Registers> registers_in_use;
  if constexpr (HasAmx) registers_in_use.emplace();

  const int depth = x_lines / ceil_div(tile.tokens, amx::rows) / panel_lines * panel_cols;
  const auto place_of = [&](int feature, std::int64_t col) {
    return Place{tile.batch, tile.first_feature + feature, col,
                 static_cast<int>(std::min<std::int64_t>(panel_cols, weight.cols - col))};
  };
  for (std::int64_t first = 0; first < weight.cols; first += depth) {
    const std::int64_t end = std::min(first + depth, weight.cols);
    const auto cols = static_cast<int>(end - first);
    const bool is_finite = stage<Dot>(product.x, tile, first, cols, x);
    for (int feature = 0; feature < tile.features; feature += Window::rows) {
      for (std::int64_t col = first; col < end; col += panel_cols) {
        const Place here = place_of(feature, col);
        const Place next = col + panel_cols < end                   ? place_of(feature, col + panel_cols)
                           : feature + Window::rows < tile.features ? place_of(feature + Window::rows, first)
                                                                    : place_of(0, end);
        Ahead ahead;
        if (next.cols > 0) Reader(weight, next).add_runs(ahead);
        const Reader reader(weight, here);
        const Block block{x + (col - first) / line_cols<Dot>,
                          ceil_div(here.cols, line_cols<Dot>),
                          tile.tokens,
                          ceil_div(cols, line_cols<Dot>),
                          sums.at(0, feature),
                          sums.stride()};
        const auto run = [&]<class Method>(Method) {
          read_panel<Method>(reader, panel, offsets + feature / lanes);
          Method::multiply(panel, block, ahead);
        };
        // Expanding would let an infinity or NaN meet the zeros, and has no room for two values at one position.
        HasAmx && is_finite && !reader.repeats_a_position() ? run(Expanded<Dot>{}) : run(Picked<Dot>{});
      }
    }
  }

  for (int token = 0; token < tile.tokens; ++token) {
    for (int feature = 0; feature < tile.features; feature += Window::rows) {
      std::uint32_t* totals = sums.at(token, feature);
      store_in_order(load<Words>(totals) - offsets[feature / lanes],
                     load<Words>(totals + lanes) - offsets[feature / lanes + 1], totals);
    }
  }
  sums.finish(product);
}

template <class Reader>
constexpr PanelKernels kernels_for() {
  constexpr auto in_amx = [](const Product& product, const Tile& tile) {
    if (!multiply_in_place<Reader>(product, tile)) multiply<Reader, true>(product, tile);
  };
  return {{"panels in dot products", multiply<Reader, false>, most_tokens, amx::rows},
          {"panels expanded for AMX", in_amx, most_tokens, amx::rows}};
}

}  // namespace spmul::cpu::avx512::panels
