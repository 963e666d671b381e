// The product of 4-bit levels with bf16 scales, for AVX-512 BF16. It needs one scale for each row of a superblock.
//
// A row has only 16 values there, so they are worked out once, as a table that a shuffle looks the levels up in. One
// vector holds all the levels of a pair of rows. Lane 4 q + w has these groups, with a slot in each half of its word:
//
//   bits 0 to 3    group 8 w + q       of the first row          bits 8 to 11     group 8 w + 4 + q   of the first row
//   bits 4 to 7    the same            of the second             bits 12 to 15    the same            of the second
#pragma once

#include "cpu/simd/dots.hpp"
#include "cpu/simd/epilogue.hpp"

namespace spmul::cpu::avx512::narrow_tables {

inline constexpr Superblock layout{4, 1};
inline constexpr int most_tokens = 4;   // Their x takes half of the registers.
inline constexpr int x_vectors = 1024;  // 64 KiB of the stack.
inline constexpr int lane_groups = 2, pairs = Superblock::rows / 2;

constexpr int group_of(int lane, int index) { return lane % 4 * 8 + index * 4 + lane / 4; }

/// One token's columns of a superblock. For each of a lane's groups, two vectors have its four columns, lane by lane.
using Columns = Words[lane_groups][2];

/// For each 16-bit element: which 16 bits of a pair's metadata hold its position, from which bit, and the first of
/// the four elements of x that the position chooses among.
struct Places {
  std::uint16_t half[lane_groups][2][2 * lanes]{}, bit[2 * lanes]{}, first[2 * lanes]{};

  constexpr Places() {
    for (int i = 0; i < 2 * lanes; ++i) {
      for (int index = 0; index < lane_groups; ++index) {
        const Field nibble = layout.nibble(0, group_of(i / 2, index));
        for (int below = 0; below < 2; ++below) {
          half[index][below][i] = static_cast<std::uint16_t>(2 * (nibble.word - layout.metadata_start()) + below);
        }
        bit[i] = static_cast<std::uint16_t>(nibble.shift + i % 2 * 2);
      }
      first[i] = static_cast<std::uint16_t>(i / 2 * 4);
    }
  }
};
inline constexpr Places places{};

/// Each level's value, twice over, since the shuffle reads five bits.
inline __m512i table_of(Words scale) {
  const Floats values = level_values(as_floats(scale));
  return raw(round_to_bf16(values, values));
}

/// The sums of a pair's two rows, in lanes that are added up only at the end.
using PairSums = Floats[2][most_tokens];

template <int Tokens>
void multiply_superblock(const std::uint32_t* superblock, int first_pair, int end_pair, const Columns* columns,
                         PairSums* sums) {
  Columns x[Tokens];
  std::memcpy(x, columns, sizeof(x));
  for (std::ptrdiff_t pair = first_pair; pair < end_pair; ++pair) {
    // The loads below jump about a superblock. Asking in rising order lets the hardware's prefetcher run ahead too.
    // Six superblocks take about as long as a trip to memory.
    prefetch<Cache::first>(superblock, 6 * layout.bytes() + layout.bytes() / pairs * pair);
    const Words levels = load<Words>(superblock + lanes * pair);
    const __m512i metadata =
        _mm512_castsi256_si512(_mm256_loadu_epi32(superblock + layout.metadata_start() + 8 * pair));
    const Words scales = Words{} + superblock[layout.scales_start() + pair];
#pragma GCC unroll 2
    for (int below = 0; below < 2; ++below) {
      const __m512i table = table_of(below == 0 ? scales << 16 : scales & 0xFFFF0000);
      Words values[lane_groups];
      __m512i picks[lane_groups];
#pragma GCC unroll 2
      for (int index = 0; index < lane_groups; ++index) {
        values[index] = words(_mm512_permutexvar_epi16(raw(levels >> (8 * index + 4 * below)), table));
        const __m512i halves = _mm512_permutexvar_epi16(_mm512_loadu_si512(places.half[index][below]), metadata);
        const Words positions = words(_mm512_srlv_epi16(halves, _mm512_loadu_si512(places.bit))) & 0x30003;
        picks[index] = raw(positions | load<Words>(places.first));
      }
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t) {
        Floats sum = sums[pair][below][t];
#pragma GCC unroll 2
        for (int index = 0; index < lane_groups; ++index) {
          const __m512i picked = _mm512_permutex2var_epi16(raw(x[t][index][0]), picks[index], raw(x[t][index][1]));
          sum = Bf16Dot::dot(sum, words(picked), values[index]);
        }
        sums[pair][below][t] = sum;
      }
    }
  }
}

inline constexpr std::array by_tokens{multiply_superblock<1>, multiply_superblock<2>, multiply_superblock<3>,
                                      multiply_superblock<4>};

/// Fills staged[superblock][token], with zeros past the last column.
[[gnu::noinline]] inline void stage(const View& x, const Tile& tile, std::int64_t first_col, int cols,
                                    Columns* staged) {
  for (int col = 0; col < cols; col += Superblock::cols) {
    for (int t = 0; t < tile.tokens; ++t, ++staged) {
      Bf16 padded[Superblock::cols];
      const Bf16* row = &x.at<Bf16>(tile.batch, tile.first_token + t, first_col + col);
      const Bf16* run = contiguous(row, x.col_stride, cols - col, padded);
#pragma GCC unroll 32
      for (int i = 0; i < lane_groups * lanes; ++i) {
        std::memcpy(reinterpret_cast<std::byte*>(staged) + 8 * i, run + 4 * group_of(i % lanes, i / lanes), 8);
      }
    }
  }
}

inline void multiply(const Product& product, const Tile& tile) {
  const Quantized weight{product.weight};
  Columns x[x_vectors * sizeof(Words) / sizeof(Columns)];
  Sums sums(tile, Sums::Along::features);

  const int depth = static_cast<int>(std::size(x)) / tile.tokens * Superblock::cols;
  for (std::int64_t first_col = 0; first_col < weight.cols; first_col += depth) {
    const auto cols = static_cast<int>(std::min<std::int64_t>(depth, weight.cols - first_col));
    stage(product.x, tile, first_col, cols, x);
    for (int feature = 0; feature < tile.features;) {
      // A tile may begin or end in the middle of a superblock.
      const std::int64_t row = tile.first_feature + feature;
      const auto first = static_cast<int>(row % Superblock::rows);
      const int end = std::min(Superblock::rows, first + round_up(tile.features - feature, Window::rows));
      const std::uint32_t* superblock = weight.superblock_at(tile.batch, row, first_col);
      PairSums lane_sums[pairs]{};
      for (int i = 0; i < ceil_div(cols, Superblock::cols); ++i, superblock += layout.words()) {
        by_tokens[tile.tokens - 1](superblock, first / 2, end / 2, x + i * tile.tokens, lane_sums);
      }
      for (int r = first; r < end; ++r, ++feature) {
        const auto& of_row = lane_sums[r / 16 * 8 + r % 8][r / 8 % 2];
        for (int t = 0; t < tile.tokens; ++t) {
          store(sums.at(t, feature), load<float>(sums.at(t, feature)) + _mm512_reduce_add_ps(of_row[t]));
        }
      }
    }
  }
  sums.finish(product);
}

}  // namespace spmul::cpu::avx512::narrow_tables
