// The dot products of AVX-512 BF16 and VNNI. A lane has 4 bytes of kept values, which meet 8 bytes of x.
//
// The extensions' instructions are assembly so that the compiler is never told of them, and cannot use them elsewhere.
#pragma once

#include "cpu/simd/elements.hpp"

namespace spmul::cpu::avx512 {

inline Words shuffle_bytes(Words bytes, Words picks) { return words(_mm512_shuffle_epi8(raw(bytes), raw(picks))); }

/// Gives the lane of `table` that each lane's low nibble names.
inline Words look_up(Words bits, Words table) { return words(_mm512_permutexvar_epi32(raw(bits), raw(table))); }

/// The same for each byte's low six bits. It needs AVX-512 VBMI, as does the next.
inline Words look_up_bytes(Words bits, Words table) {
  Words found;
  asm("vpermb %2, %1, %0" : "=v"(found) : "v"(bits), "v"(table));
  return found;
}

/// Each byte gets eight bits of its own 64 in `source`, from the one that it names.
inline Words bytes_from_bits(Words first_bits, Words source) {
  Words found;
  asm("vpmultishiftqb %2, %1, %0" : "=v"(found) : "v"(first_bits), "v"(source));
  return found;
}

/// The table of first * low position + second * high position + base.
inline Words position_table(std::uint32_t first, std::uint32_t second, std::uint32_t base) {
  const Words nibble = lane_numbers();
  return (nibble & 3) * first + (nibble >> 2) * second + base;
}

/// The lanes of `low` and then those of `high`. Subnormals become zeros.
inline Words round_to_bf16(Floats low, Floats high) {
  Words rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(low), "v"(high));
  return rounded;
}

/// What each 4-bit level stands for, before rounding. Level 0 gives 0 under any scale.
inline Floats level_values(Floats scale) {
  return _mm512_maskz_mul_ps(0xFFFE, Floats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}, scale);
}

/// A lane is one group.
struct Bf16Dot {
  using Staged = Bf16;
  using Sum = Floats;
  static constexpr std::uint32_t x_offset = 0;

  static Words pick_from_8_bytes(Words bits) {
    return look_up(bits, position_table(0x00000202, 0x02020000, 0x01000100));
  }

  /// Subnormals count as zeros, going in and coming out.
  static Floats dot(Floats sum, Words x, Words values) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(values));
    return sum;
  }
};

/// A lane is two groups. The instruction takes one operand unsigned, so x is staged as x + 128.
struct Int8Dot {
  using Staged = std::uint8_t;
  using Sum = Words;
  static constexpr std::uint32_t x_offset = 0x80808080;

  static Words pick_from_8_bytes(Words bits) {
    return look_up(bits, position_table(0x00000001, 0x00000100, 0)) |
           look_up(bits >> 4, position_table(0x00010000, 0x01000000, 0x04040000));
  }

  static Words dot(Words sum, Words x, Words values) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(values));
    return sum;
  }
};

}  // namespace spmul::cpu::avx512
