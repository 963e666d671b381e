// The product of a quantized weight and a few tokens. Levels become values in registers, and are never stored.
//
// A lane is a pair of rows, r and r + 8, which share their words in a superblock. So each lane has its own scale, all
// lanes meet the same group of x, and no sum crosses lanes:
//
//   for each superblock
//     for each vector of pairs          their words are transposed, so that a vector has one word of each pair
//       for each kept value             sums[token][:] += value[:] * x[token][4 * group + position[:]]
#pragma once

#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/level_pairs.hpp"

namespace spmul::cpu::SPMUL_TARGET {

namespace narrow_levels {

inline constexpr int register_tokens = registers / 4;  // A token has two sums, and sums get half of the registers.
inline constexpr int x_floats = 16384;                 // 64 KiB of the stack.

/// The scales of a vector of pairs. Each is also given times `spread`, which is 2 to the bits that T lacks beside fp32.
///
/// A value must be rounded to T. The product v of a level and a scale is exact in fp32, and v * (spread + 1) is rounded
/// at T's last place of v. Taking v * spread away then leaves the rounded v, for two multiply-adds in all.
struct Scales {
  Floats plain[4][2], spread[4][2];
  int quarters_each;
  bool may_overflow;

  template <class T>
  static Scales of(const std::uint32_t* superblock, Superblock layout, int first_pair) {
    constexpr float factor = 1 << (23 - T::fraction_bits);
    // Up to here the largest level gives a finite T, and a finite float when it is spread.
    const std::uint32_t largest = T(std::is_same_v<T, Fp16> ? 65504.0F / (1 << (layout.bits - 1)) : 0x1p100F).bits;
    Scales scales;
    scales.quarters_each = 4 / layout.scales;
    std::uint32_t excess = 0;  // Adding to both halves of a word sets the top bit of one that is above `largest`.
    for (int index = 0; index < layout.scales; ++index) {
      const std::uint32_t* words = superblock + layout.scales_start() + index * Superblock::rows / 2 + first_pair;
      for (int lane = 0; lane < lanes; ++lane) excess |= (words[lane] & 0x7FFF7FFF) + (0x7FFF - largest) * 0x10001;
      for (int below = 0; below < 2; ++below) {
        std::uint16_t halves[lanes];
        store_narrowed(halves, load<Words>(words) >> 16 * below);
        scales.plain[index][below] = load_floats(reinterpret_cast<const T*>(halves));
        scales.spread[index][below] = scales.plain[index][below] * factor;
      }
    }
    scales.may_overflow = (excess & 0x80008000) != 0;
    return scales;
  }
};

/// For each token, the sums of the pairs' first rows and of their second.
using Totals = Floats[2];

/// `x` has a superblock's columns for one token after another.
template <int Bits, int Tokens>
void multiply_pairs(const LevelPairs<Bits>& pairs, const Scales& scales, const float* x, Totals* totals) {
  Floats sums[Tokens][2]{};
#pragma GCC unroll 1
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Floats *plain = scales.plain[quarter / scales.quarters_each],
                 *spread = scales.spread[quarter / scales.quarters_each];
    const Floats up[2]{spread[0] + plain[0], spread[1] + plain[1]}, down[2]{-spread[0], -spread[1]};
    pairs.for_each_value(
        quarter, [&](int group, int below, int, Floats level, Words picks) __attribute__((always_inline)) {
          const Floats value = multiply_add(level, down[below], level * up[below]);
#pragma GCC unroll 8
          for (int t = 0; t < Tokens; ++t) {
            const Floats picked = shuffle_floats(repeat_quad(x + t * Superblock::cols + 4 * group), picks);
            sums[t][below] = multiply_add(picked, value, sums[t][below]);
          }
        });
  }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * Tokens; ++i) totals[i / 2][i % 2] += sums[i / 2][i % 2];
}

/// The same sums in the same order for one token, from scales that are huge or not finite.
template <class T, int Bits>
[[gnu::cold]] void multiply_with_any_scales(const LevelPairs<Bits>& pairs, const Scales& scales, const float* x,
                                            Totals& totals) {
  Floats sums[2]{};
  for (int quarter = 0; quarter < 4; ++quarter) {
    pairs.for_each_value(quarter, [&](int group, int below, int, Floats level, Words picks) __attribute__((noinline)) {
      T rounded[lanes];
      store_floats(rounded, level == 0 ? Floats{} : level * scales.plain[quarter / scales.quarters_each][below]);
      sums[below] = multiply_add(shuffle_floats(repeat_quad(x + 4 * group), picks), load_floats(rounded), sums[below]);
    });
  }
  for (int below = 0; below < 2; ++below) totals[below] += sums[below];
}

template <int Bits, int... Fewer>
constexpr auto loops(std::integer_sequence<int, Fewer...>) {
  return std::array{multiply_pairs<Bits, Fewer + 1>...};
}

/// Fills staged[superblock][token][column], with zeros past the last column.
template <class T>
[[gnu::noinline]] void stage(const View& x, const Tile& tile, std::int64_t first_col, int cols, float* staged) {
  for (int t = 0; t < tile.tokens; ++t) {
    const T* row = &x.at<T>(tile.batch, tile.first_token + t, first_col);
    for (int col = 0; col < round_up(cols, Superblock::cols); col += lanes) {
      T padded[lanes];
      const Floats run =
          col < cols ? load_floats(contiguous(row + col * x.col_stride, x.col_stride, cols - col, padded)) : Floats{};
      store(staged + (col / Superblock::cols * tile.tokens + t) * Superblock::cols + col % Superblock::cols, run);
    }
  }
}

/// Adds one token's totals to the tile's sums, in the order of their rows.
inline void add_rows(const Totals& totals, std::uint32_t* sums) {
  for (int i = 0; i < 2 * lanes; ++i) {
    const int lane = i / 16 * Window::pair_distance + i % Window::pair_distance;
    store(sums + i, load<float>(sums + i) + totals[i / Window::pair_distance % 2][lane]);
  }
}

template <class T, int Bits>
void multiply(const Product& product, const Tile& tile) {
  static constexpr auto by_tokens = loops<Bits>(std::make_integer_sequence<int, register_tokens>{});
  constexpr int vector_rows = 2 * lanes, most_vectors = Superblock::rows / vector_rows;
  const Quantized weight{product.weight};
  const Superblock layout = weight.layout();
  alignas(64) float x[x_floats];
  Sums sums(tile, Sums::Along::features);

  const int depth = x_floats / tile.tokens / Superblock::cols * Superblock::cols;
  for (std::int64_t first_col = 0; first_col < weight.cols; first_col += depth) {
    const auto cols = static_cast<int>(std::min<std::int64_t>(depth, weight.cols - first_col));
    stage<T>(product.x, tile, first_col, cols, x);
    for (int feature = 0; feature < tile.features;) {
      // A tile may begin or end in the middle of a superblock.
      const std::int64_t row = tile.first_feature + feature;
      const auto skipped = static_cast<int>(row % Superblock::rows);
      const int vectors = ceil_div(std::min(Superblock::rows - skipped, tile.features - feature), vector_rows);
      const std::uint32_t* superblock = weight.superblock_at(tile.batch, row, first_col);
      Totals totals[most_vectors][register_tokens]{};
      for (int col = 0; col < cols; col += Superblock::cols, superblock += layout.words()) {
        for (int v = 0; v < vectors; ++v) {
          // The loads below jump about a superblock. Asking in rising order lets the hardware's prefetcher run ahead
          // too.
          // Three superblocks take longer than a trip to memory.
          const int share = layout.bytes() / vectors;
          for (int at = 0; at < share; at += 64)
            prefetch<Cache::second>(superblock, 3 * layout.bytes() + v * share + at);
          const int first_pair = skipped / 2 + v * lanes;
          const LevelPairs<Bits> pairs(superblock, first_pair);
          const Scales scales = Scales::of<T>(superblock, layout, first_pair);
          const float* tokens = x + col * tile.tokens;
          if (!scales.may_overflow) {
            by_tokens[tile.tokens - 1](pairs, scales, tokens, totals[v]);
            continue;
          }
          for (int t = 0; t < tile.tokens; ++t) {
            multiply_with_any_scales<T>(pairs, scales, tokens + t * Superblock::cols, totals[v][t]);
          }
        }
      }
      for (int v = 0; v < vectors; ++v, feature += vector_rows) {
        for (int t = 0; t < tile.tokens; ++t) add_rows(totals[v][t], sums.at(t, feature));
      }
    }
  }
  sums.finish(product);
}

}  // namespace narrow_levels

inline TileKernel narrow_levels_kernel(const Quantized& weight) {
  using namespace narrow_levels;
  return weight.visit_elements([&]<class T, int>() {
    return TileKernel{"narrow from levels", weight.bits == 4 ? multiply<T, 4> : multiply<T, 8>, register_tokens};
  });
}

}  // namespace spmul::cpu::SPMUL_TARGET
