#include "cpu/simd/prelude.hpp"

#if SPMUL_X86
#define SPMUL_TARGET avx2
SPMUL_BEGIN_AVX2

namespace spmul::cpu::avx2 {

constexpr int lanes = 8, registers = 16;
constexpr bool has_fp16_instructions = true;
using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));

inline __m256i raw(Words vector) { return reinterpret_cast<__m256i>(vector); }
inline Words words(__m256i vector) { return reinterpret_cast<Words>(vector); }
inline __m128i load_16_bytes(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
inline void store_16_bytes(void* to, __m128i from) { _mm_storeu_si128(static_cast<__m128i*>(to), from); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Words load_extended(const std::int8_t* source) { return words(_mm256_cvtepi8_epi32(_mm_loadu_si64(source))); }
inline Words load_extended(const std::uint8_t* source) { return words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))); }
inline Words load_extended(const std::uint16_t* source) { return words(_mm256_cvtepu16_epi32(load_16_bytes(source))); }

inline __m128i low_halves(Words from) {
  const __m256i low = raw(from & 0xFFFF);
  return _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
inline void store_narrowed(std::uint16_t* to, Words from) { store_16_bytes(to, low_halves(from)); }
inline void store_narrowed(std::uint8_t* to, Words from) {
  const __m128i halves = low_halves(from & 0xFF);
  _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
}

inline Floats load_fp16(const void* source) { return _mm256_cvtph_ps(load_16_bytes(source)); }
inline void store_fp16(void* to, Floats from) { store_16_bytes(to, _mm256_cvtps_ph(from, _MM_FROUND_TO_NEAREST_INT)); }

/// One shuffle does the work of widening and shifting. An index of 0x80 gives a zero byte.
inline Floats load_bf16(const void* source) {
  const Words places = {0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(source)), raw(places)));
}

/// A vector of values never spans two words.
inline Words gather_words(const std::uint32_t* source, const std::uint32_t* /*indices*/) { return Words{} + *source; }

inline Floats shuffle_floats(Floats quads, Words picks) { return _mm256_permutevar_ps(quads, raw(picks)); }
inline Floats repeat_quad(const float* quad) { return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(quad)); }

inline Floats signed_nibbles(Words bits, int shift) {
  return __builtin_convertvector(reinterpret_cast<Ints>(bits << (28 - shift)) >> 28, Floats);
}

inline Words interleave_low(Words a, Words b) { return words(_mm256_unpacklo_epi32(raw(a), raw(b))); }
inline Words interleave_high(Words a, Words b) { return words(_mm256_unpackhi_epi32(raw(a), raw(b))); }
inline Words interleave_low_pairs(Words a, Words b) { return words(_mm256_unpacklo_epi64(raw(a), raw(b))); }
inline Words interleave_high_pairs(Words a, Words b) { return words(_mm256_unpackhi_epi64(raw(a), raw(b))); }
inline Words even_quads(Words a, Words b) { return words(_mm256_permute2x128_si256(raw(a), raw(b), 0x20)); }
inline Words odd_quads(Words a, Words b) { return words(_mm256_permute2x128_si256(raw(a), raw(b), 0x31)); }

}  // namespace spmul::cpu::avx2

#include "cpu/simd/groups.hpp"
#include "cpu/simd/narrow.hpp"
#include "cpu/simd/narrow_levels.hpp"
#include "cpu/simd/quantized.hpp"
#include "cpu/simd/wide.hpp"

namespace spmul::cpu::avx2 {

constinit const Kernels kernels{narrow_kernel, narrow_levels_kernel, wide_kernel, group_kernels, level_kernels};

}  // namespace spmul::cpu::avx2

SPMUL_END_TARGET
#endif
