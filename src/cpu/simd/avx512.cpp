#include "cpu/simd/prelude.hpp"

#if SPMUL_X86
#define SPMUL_TARGET avx512
SPMUL_BEGIN_AVX512

namespace spmul::cpu::avx512 {

constexpr int lanes = 16, registers = 32;
constexpr bool has_fp16_instructions = true;
using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));

inline __m512i raw(Words vector) { return reinterpret_cast<__m512i>(vector); }
inline Words words(__m512i vector) { return reinterpret_cast<Words>(vector); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Words load_extended(const std::int8_t* source) { return words(_mm512_cvtepi8_epi32(_mm_loadu_epi8(source))); }
inline Words load_extended(const std::uint8_t* source) { return words(_mm512_cvtepu8_epi32(_mm_loadu_epi8(source))); }
inline Words load_extended(const std::uint16_t* source) {
  return words(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(source)));
}
inline void store_narrowed(std::uint8_t* to, Words from) { _mm_storeu_epi8(to, _mm512_cvtepi32_epi8(raw(from))); }
inline void store_narrowed(std::uint16_t* to, Words from) { _mm256_storeu_epi16(to, _mm512_cvtepi32_epi16(raw(from))); }

inline Floats load_fp16(const void* source) { return _mm512_cvtph_ps(_mm256_loadu_epi16(source)); }
inline void store_fp16(void* to, Floats from) {
  _mm256_storeu_epi16(to, _mm512_maskz_cvtps_ph(0xFFFF, from, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats load_bf16(const std::uint16_t* source) { return reinterpret_cast<Floats>(load_extended(source) << 16); }

inline Words gather_words(const std::uint32_t* source, const std::uint32_t* indices) {
  const __m512i eight = _mm512_castsi256_si512(_mm256_loadu_epi32(source));
  return words(_mm512_permutexvar_epi32(_mm512_loadu_si512(indices), eight));
}

inline Floats shuffle_floats(Floats quads, Words picks) { return _mm512_permutevar_ps(quads, raw(picks)); }
inline Floats repeat_quad(const float* quad) { return _mm512_broadcast_f32x4(_mm_loadu_ps(quad)); }

/// The shuffle reads only the low four bits of its indices.
inline Floats signed_nibbles(Words bits, int shift) {
  return _mm512_permutexvar_ps(raw(bits >> shift), Floats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1});
}

inline Words interleave_low(Words a, Words b) { return words(_mm512_unpacklo_epi32(raw(a), raw(b))); }
inline Words interleave_high(Words a, Words b) { return words(_mm512_unpackhi_epi32(raw(a), raw(b))); }
inline Words interleave_low_pairs(Words a, Words b) { return words(_mm512_unpacklo_epi64(raw(a), raw(b))); }
inline Words interleave_high_pairs(Words a, Words b) { return words(_mm512_unpackhi_epi64(raw(a), raw(b))); }
inline Words even_quads(Words a, Words b) { return words(_mm512_shuffle_i32x4(raw(a), raw(b), 0x88)); }
inline Words odd_quads(Words a, Words b) { return words(_mm512_shuffle_i32x4(raw(a), raw(b), 0xDD)); }

/// Subnormals count as zeros, going in and coming out. The extensions' instructions are assembly so that the compiler
/// is never told of them, and cannot use them elsewhere.
inline Floats dot_bf16(Floats sum, Words x, Words values) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(values));
  return sum;
}

}  // namespace spmul::cpu::avx512

#include "cpu/simd/groups.hpp"
#include "cpu/simd/narrow.hpp"
#include "cpu/simd/narrow_levels.hpp"
#include "cpu/simd/narrow_tables.hpp"
#include "cpu/simd/quantized.hpp"
#include "cpu/simd/wide.hpp"

namespace spmul::cpu::avx512 {

/// Looks up each lane's low nibble in the table of first * low position + second * high position + base.
inline Words look_up(Words bits, std::uint32_t first, std::uint32_t second, std::uint32_t base) {
  const Words nibble = lane_numbers();
  return words(_mm512_permutexvar_epi32(raw(bits), raw((nibble & 3) * first + (nibble >> 2) * second + base)));
}

/// The method that keeps elements as they are stored. A byte shuffle picks a lane's worth of x.
template <class Dot>
struct DotMethod : Dot {
  using typename Dot::Sum;

  static Words load(const void* elements) { return words(_mm512_loadu_si512(elements)); }

  /// Odd lanes pick from the second 8 bytes of their 16.
  static Words pick(Words bits) { return Dot::pick_from_8_bytes(bits) | lane_numbers() % 2 * 0x08080808; }

  static Sum accumulate(Sum sum, Words x, Words picks, Words values) {
    return Dot::dot(sum, words(_mm512_shuffle_epi8(raw(x), raw(picks))), values);
  }
};

/// A lane is one group.
struct Bf16Dot {
  using Staged = Bf16;
  using Sum = Floats;
  static constexpr std::uint32_t x_offset = 0;

  static Words pick_from_8_bytes(Words bits) { return look_up(bits, 0x00000202, 0x02020000, 0x01000100); }

  static Floats dot(Floats sum, Words x, Words values) { return dot_bf16(sum, x, values); }
};

/// A lane is two groups. The instruction takes one operand unsigned, so x is staged as x + 128.
struct Int8Dot {
  using Staged = std::uint8_t;
  using Sum = Words;
  static constexpr std::uint32_t x_offset = 0x80808080;

  static Words pick_from_8_bytes(Words bits) {
    return look_up(bits, 0x00000001, 0x00000100, 0) | look_up(bits >> 4, 0x00010000, 0x01000000, 0x04040000);
  }

  static Words dot(Words sum, Words x, Words values) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(values));
    return sum;
  }
};

constinit const Kernels kernels{narrow_kernel, narrow_levels_kernel, wide_kernel, group_kernels, level_kernels};
constinit const TileKernel bf16_dot_kernel = narrow_kernel_of<Bf16, DotMethod<Bf16Dot>>("narrow in bf16 dot products");
constinit const TileKernel table_kernel{"narrow from tables, in bf16 dot products", narrow_tables::multiply,
                                        narrow_tables::most_tokens};
constinit const TileKernel int8_dot_kernel =
    narrow_kernel_of<std::int8_t, DotMethod<Int8Dot>>("narrow in int8 dot products");

}  // namespace spmul::cpu::avx512

SPMUL_END_TARGET
#endif
