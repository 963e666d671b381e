// The vectors of AVX-512, as prelude.hpp lists them.
#pragma once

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

}  // namespace spmul::cpu::avx512
