// AMX's product with an x that it can read where it lies. Copying x for each tile would take a fifth of the time.
//
// Without that copy the first-level cache has room for two panels, so the sums leave the registers half as often. They
// are added in the same order as in panels.hpp, and have the same bits.
#pragma once

#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/panel_methods.hpp"

namespace spmul::cpu::avx512::panels {

template <class Reader>
[[gnu::noinline]] void expand_panel(const Reader reader, Panel& panel) {
  reader.for_each_step([&](int below, int step, Words values, Words positions) __attribute__((always_inline)) {
    Expanded<typename Reader::Dot>::prepare(values, positions, panel[below][step]);
  });
}

/// Returns false, with nothing written, if x must be copied after all, or if expanding the weight is not right for it.
template <class Reader>
[[gnu::noinline]] bool multiply_in_place(const Product& product, const Tile& tile) {
  using Dot = typename Reader::Dot;
  constexpr bool is_bf16 = std::is_same_v<Dot, Bf16Dot>;
  using T = std::conditional_t<is_bf16, Bf16, std::int8_t>;
  constexpr int panel_cols = panel_lines * line_cols<Dot>, depth = most_panels * panel_cols;
  const View& x = product.x;
  const std::int64_t cols = x.cols;
  if (!x.has_aligned_rows(amx::row_bytes) || cols % line_cols<Dot> != 0 || x.rows < amx::rows) return false;

  // A last group of fewer than 16 tokens starts early, so that AMX reads nothing past x.
  const int tokens = tile.tokens, last_group = (tokens - 1) / amx::rows * amx::rows;
  const int repeated = last_group + amx::rows - tokens;
  Panel panels[most_panels];
  Sums sums(tile, Sums::Along::features);
  std::fill(sums.at(tokens, 0), sums.at(tokens + repeated, 0), 0);
  const amx::Registers registers_in_use;

  const auto for_each_panel = [&](int feature, std::int64_t first, auto visit) {
    for (std::int64_t col = first; col < std::min(first + depth, cols); col += panel_cols) {
      const auto width = static_cast<int>(std::min<std::int64_t>(panel_cols, cols - col));
      visit(Reader(product.weight, {tile.batch, tile.first_feature + feature, col, width}),
            panels[(col - first) / panel_cols]);
    }
  };
  const std::int64_t row_bytes = x.row_stride * std::int64_t{sizeof(T)}, sums_stride = sums.stride();
  for (int feature = 0; feature < tile.features; feature += Window::rows) {
    std::uint32_t* const own_sums = sums.at(0, feature);
    for (std::int64_t col = 0; col < cols; col += depth) {
      bool repeats_a_position = false;
      for_each_panel(feature, col, [&](const Reader& reader, Panel& panel) {
        repeats_a_position |= reader.repeats_a_position();
        expand_panel(reader, panel);
      });
      if (repeats_a_position) return false;

      Ahead ahead;
      const auto look_ahead = [&](const Reader& reader, const Panel&) { reader.add_runs(ahead); };
      if (col + depth < cols) {
        for_each_panel(feature, col + depth, look_ahead);
      } else if (feature + Window::rows < tile.features) {
        for_each_panel(feature + Window::rows, 0, look_ahead);
      }

      const std::byte* const corner = x.address(tile.batch, tile.first_token, col);
      const auto group = [=](int token) {
        return token < tokens ? corner + std::min(token, tokens - amx::rows) * row_bytes : nullptr;
      };
      const int lines = static_cast<int>(std::min<std::int64_t>(depth, cols - col)) / line_cols<Dot>;
      for (int token = 0; token < tokens; token += 2 * amx::rows) {
        multiply_in_amx<T>(panels, lines,
                           {group(token), group(token + amx::rows), row_bytes, amx::row_bytes,
                            own_sums + token * sums_stride, sums_stride},
                           ahead, ceil_div(tokens, 2 * amx::rows) * lines);
      }
    }
    // An infinity or NaN in x has met the zeros, and so shows in every sum of its token.
    for (int token = 0; token < tokens; ++token) {
      const std::uint32_t* totals = sums.at(token < last_group ? token : token + repeated, feature);
      if (is_bf16 && !std::isfinite(bit_cast<float>(*totals))) return false;
      store_in_order(load<Words>(totals), load<Words>(totals + lanes), sums.at(token, feature));
    }
  }
  sums.finish(product);
  return true;
}

}  // namespace spmul::cpu::avx512::panels
