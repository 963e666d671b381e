// A superblock's levels with a pair of rows in each lane. Rows r and r + 8 are a pair, and share their words.
#pragma once

#include "cpu/simd/elements.hpp"

namespace spmul::cpu::SPMUL_TARGET {

/// A vector of pairs within one superblock.
template <int Bits>
struct LevelPairs {
  static constexpr int pair_words = 16;  // Of levels, in each plane: four threads' 16 bytes.
  static constexpr int plane_words = 4 * Superblock::threads;
  static constexpr int scale_groups = 8;  // No scale covers fewer.

  Words levels[Bits / 4][pair_words];
  Words positions[lanes];

  LevelPairs(const std::uint32_t* superblock, int first_pair) {
    for (int plane = 0; plane < Bits / 4; ++plane) {
      for (int first = 0; first < pair_words; first += lanes) {
        gather(superblock + plane * plane_words + first_pair * pair_words + first, pair_words, levels[plane] + first);
      }
    }
    // A pair has 8 words. A wider vector runs on into the next pair's, or into the scales.
    gather(superblock + Superblock{Bits, 1}.metadata_start() + first_pair * 8, 8, positions);
  }

  [[gnu::always_inline]] static void gather(const std::uint32_t* words, int stride, Words* transposed) {
    Words square[lanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) square[lane] = load<Words>(words + lane * stride);
    transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) transposed[lane] = square[lane];
  }

  /// Calls visit(group, below, slot, levels, picks) for each kept value in a quarter of the superblock's columns.
  template <class Visit>
  [[gnu::always_inline]] void for_each_value(int quarter, Visit visit) const {
    constexpr Superblock layout{Bits, 1};
    const int level_word = layout.level(0, scale_groups * quarter, 0).word;
    const Words* level_words = levels[level_word / plane_words] + level_word % plane_words;
    const Words* position_words = positions + layout.nibble(0, scale_groups * quarter).word - layout.metadata_start();
#pragma GCC unroll 32
    for (int i = 0; i < 4 * scale_groups; ++i) {
      const int group = i / 4, below = i / 2 % 2, slot = i % 2, row = below * Window::pair_distance;
      const Field level = layout.level(row, group, slot), nibble = layout.nibble(row, group);
      const Words word = level_words[level.word];
      const auto on_top = reinterpret_cast<Ints>(word << (32 - Bits - level.shift));
      visit(scale_groups * quarter + group, below, slot,
            Bits == 4 ? signed_nibbles(word, level.shift) : __builtin_convertvector(on_top >> 24, Floats),
            position_words[nibble.word - layout.metadata_start()] >> (nibble.shift + 2 * slot));
    }
  }
};

}  // namespace spmul::cpu::SPMUL_TARGET
