// The product of 4-bit levels with bf16 scales and up to 16 tokens, for AMX. It needs one scale for each row of a
// superblock, and the byte shuffles of AVX-512 VBMI.
//
// The weight is the instruction's A, so a vector has one row of it, and needs no transposing. Each 16-bit element is a
// group. Its levels are moved to their positions while they are still nibbles, and then looked up among the row's 16
// values. That gives four dense vectors, one for each position. x is staged in the same order, as B.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/dots.hpp"
#include "cpu/simd/epilogue.hpp"

namespace spmul::cpu::avx512::amx_tables {

inline constexpr Superblock layout{4, 1};
inline constexpr int most_tokens = amx::rows;
inline constexpr int x_words = 16384;  // 64 KiB of the stack.
inline constexpr int pairs = Window::rows / 2;
inline constexpr int prefetch_bytes = 2 * layout.bytes();  // They take about as long as a trip to memory.

/// This is the order that one shuffle and one transposition leave x in.
constexpr int group_of(int element) { return element / 2 % 4 * 8 + element / 8 * 2 + element % 2; }

/// The controls of the shuffles. A byte is one kept value of a group.
struct Places {
  std::uint8_t level_byte[4 * lanes]{}, position_bit[2][4 * lanes]{};
  std::uint32_t position_word[lanes]{};
  std::uint16_t column[2 * lanes]{};

  constexpr Places() {
    for (int byte = 0; byte < 4 * lanes; ++byte) {
      const int element = byte / 2, slot = byte % 2, lane = byte / 4;
      const Field level = layout.level(0, group_of(element), slot), nibble = layout.nibble(0, group_of(element));
      level_byte[byte] = static_cast<std::uint8_t>(4 * level.word + level.shift / 8);
      position_word[lane] = nibble.word - layout.metadata_start();
      for (int below = 0; below < 2; ++below)
        position_bit[below][byte] = static_cast<std::uint8_t>(lane % 2 * 32 + 16 * below + nibble.shift + 2 * slot);
      column[element] = static_cast<std::uint16_t>(element % 8 * 4 + element / 8);
    }
  }
};
inline constexpr Places places{};

/// 32 rows of a superblock with their zeros: by 16 rows, by position, and by row.
using Expanded = Words[2][4][amx::rows];

/// The 16 values of each row of each pair.
using Tables = Words[pairs];

[[gnu::always_inline]] inline void fill_tables(const std::uint32_t* scales, Tables& tables) {
  float widened[2][pairs];
  store(widened[0], load<Words>(scales) << 16);
  store(widened[1], load<Words>(scales) & 0xFFFF0000);
  // A broadcast from memory is free, and one from a register is a shuffle.
  asm("" : "+m"(widened));
#pragma GCC unroll 16
  for (int pair = 0; pair < pairs; ++pair)
    tables[pair] = round_to_bf16(level_values(splat(widened[0][pair])), level_values(splat(widened[1][pair])));
}

[[gnu::always_inline]] inline void expand_pair(const std::uint32_t* level_words, const std::uint32_t* position_words,
                                               const Words& tables, Words (&rows)[4][amx::rows], int first_row) {
  const Words levels = look_up_bytes(load<Words>(places.level_byte), load<Words>(level_words));
  const Words metadata = gather_words(position_words, places.position_word);
#pragma GCC unroll 2
  for (int below = 0; below < 2; ++below) {
    // Twice over, since the shuffle reads five bits.
    const __m512i table = _mm512_broadcast_i64x4(load<__m256i>(reinterpret_cast<const __m256i*>(&tables) + below));
    const Words own = levels >> 4 * below & 0x0F0F0F0F;
    const Words positions = bytes_from_bits(load<Words>(places.position_bit[below]), metadata);
    const int row = first_row + below * Window::pair_distance;
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      // A level is multiplied by 1 at the half's first position, by 16 at its second, and by 0 elsewhere.
      const Words factors = look_up_bytes(positions, Words{} + (0x1001U << 16 * half));
      const Words two = words(_mm512_maddubs_epi16(raw(own), raw(factors)));
      rows[2 * half][row] = words(_mm512_permutexvar_epi16(raw(two), table));
      rows[2 * half + 1][row] = words(_mm512_permutexvar_epi16(raw(two >> 4), table));
    }
  }
}

/// Fills staged[superblock][position][pair of groups][token], with zeros past the last token and column. Returns
/// whether all of it is finite.
[[gnu::noinline]] inline bool stage(const View& x, const Tile& tile, std::int64_t first_col, int cols, int width,
                                    std::uint32_t* staged) {
  constexpr int run_cols = 2 * lanes;
  const int width_bits = std::countr_zero(static_cast<unsigned>(width));
  __m512i largest{};
  for (int col = 0; col < cols; col += Superblock::cols, staged += Superblock::cols / 2 * width) {
    for (int first = 0; first < 4 * width; first += lanes) {
      Words square[lanes];
      for (int i = 0; i < lanes; ++i) {
        const int token = (first + i) & (width - 1), start = col + ((first + i) >> width_bits) * run_cols;
        Words run{};
        if (token < tile.tokens && start < cols) {
          Bf16 padded[run_cols];
          const Bf16* row = &x.at<Bf16>(tile.batch, tile.first_token + token, first_col + start);
          run = load<Words>(contiguous(row, x.col_stride, cols - start, padded));
        }
        largest = _mm512_max_epu16(largest, raw(run & 0x7FFF7FFF));
        square[i] = words(_mm512_permutexvar_epi16(_mm512_loadu_si512(places.column), raw(run)));
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) store(staged + 4 * width * i + first, square[i]);
    }
  }
  return _mm512_cmpgt_epu16_mask(largest, _mm512_set1_epi16(Bf16::largest_finite)) == 0;
}

/// Rows that wait to be multiplied. AMX cannot load what is still being stored, so it works one step behind.
/// Registers 0 to 3 hold the sums of a superblock's rows, 4 and 5 hold x, and 6 and 7 the weight.
struct Waiting {
  const Expanded* rows = nullptr;
  const std::uint32_t* x = nullptr;
  int width = 0, half = 0;

  template <int X>
  [[gnu::always_inline]] void multiply(int position) const {
    amx::load<X>(x + position * amx::rows * width, 4 * width);
    amx::load<6>((*rows)[0][position]);
    half == 0 ? amx::multiply<Bf16, 0, 6, X>() : amx::multiply<Bf16, 2, 6, X>();
    amx::load<7>((*rows)[1][position]);
    half == 0 ? amx::multiply<Bf16, 1, 7, X>() : amx::multiply<Bf16, 3, 7, X>();
  }
  [[gnu::always_inline]] void multiply_at(int position) const {
    position % 2 == 0 ? multiply<4>(position) : multiply<5>(position);
  }
};

/// Multiplies the halves from `first` to `end` of a run of superblocks.
[[gnu::noinline]] inline void multiply_rows(const std::uint32_t* superblock, int count, int first, int end,
                                            const std::uint32_t* x, int width) {
  Expanded expanded[2];
  Waiting waiting;
  for (int i = 0, turn = 0; i < count; ++i, superblock += layout.words(), x += Superblock::cols / 2 * width) {
    for (int half = first; half < end; ++half, turn ^= 1) {
      Tables tables;
      fill_tables(superblock + layout.scales_start() + half * pairs, tables);
      const std::uint32_t* levels = superblock + half * pairs * lanes;
      const std::uint32_t* positions = superblock + layout.metadata_start() + half * pairs * 8;
      const std::uint32_t* middle = superblock + half * (layout.words() / 2);
      Expanded& rows = expanded[turn];
#pragma GCC unroll 16
      for (int pair = 0; pair < pairs; ++pair) {
        // The loads jump about a superblock. Asking in rising order lets the hardware's prefetcher run ahead too.
        constexpr int share = layout.bytes() / (2 * pairs);
        for (const int at : {0, share / 2}) prefetch<Cache::first>(middle, prefetch_bytes + share * pair + at);
        expand_pair(levels + lanes * pair, positions + 8 * pair, tables[pair], rows[pair / 8], pair % 8);
        // Spread out, AMX's instructions run beside the shuffles.
        if (pair % 4 == 3 && waiting.rows != nullptr) waiting.multiply_at(pair / 4);
      }
      waiting = {&rows, x, width, half};
    }
  }
  for (int position = 0; position < 4; ++position) waiting.multiply_at(position);
}

template <int Half>
void load_sums(Sums& sums, int feature) {
  amx::load<2 * Half>(sums.at(0, feature));
  amx::load<2 * Half + 1>(sums.at(0, feature + amx::rows));
}

template <int Half>
void store_sums(Sums& sums, int feature) {
  amx::store<2 * Half>(sums.at(0, feature), amx::row_bytes);
  amx::store<2 * Half + 1>(sums.at(0, feature + amx::rows), amx::row_bytes);
}

/// Returns false, with nothing written, if x has an infinity or NaN. It must not meet the zeros.
[[gnu::noinline]] inline bool multiply_if_finite(const Product& product, const Tile& tile) {
  const Quantized weight{product.weight};
  const int width = std::max(4, static_cast<int>(std::bit_ceil(static_cast<unsigned>(tile.tokens))));
  alignas(64) std::uint32_t x[x_words];
  Sums sums(tile, Sums::Along::tokens);
  const amx::Registers registers_in_use(4 * width);

  const int depth = 2 * x_words / width;
  for (std::int64_t first_col = 0; first_col < weight.cols; first_col += depth) {
    const auto cols = static_cast<int>(std::min<std::int64_t>(depth, weight.cols - first_col));
    const std::uint32_t* corner = weight.superblock_at(tile.batch, tile.first_feature, first_col);
    for (int at = 0; at < prefetch_bytes; at += 64) prefetch<Cache::second>(corner, at);
    if (!stage(product.x, tile, first_col, cols, width, x)) return false;
    for (int feature = 0; feature < tile.features;) {
      // A tile may begin or end in the middle of a superblock.
      const std::int64_t row = tile.first_feature + feature;
      const auto first = static_cast<int>(row / Window::rows % 2);
      const int end = std::min(2, first + ceil_div(tile.features - feature, Window::rows));
      const int second = feature + (1 - first) * Window::rows;
      if (first == 0) load_sums<0>(sums, feature);
      if (end == 2) load_sums<1>(sums, second);
      multiply_rows(weight.superblock_at(tile.batch, row, first_col), ceil_div(cols, Superblock::cols), first, end, x,
                    width);
      if (first == 0) store_sums<0>(sums, feature);
      if (end == 2) store_sums<1>(sums, second);
      feature += (end - first) * Window::rows;
    }
  }
  sums.finish(product);
  return true;
}

}  // namespace spmul::cpu::avx512::amx_tables
