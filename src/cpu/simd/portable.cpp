// The compiler's own 128-bit vectors, which become SSE2 on x86-64 and NEON on aarch64.
#include "cpu/simd/prelude.hpp"

#define SPMUL_TARGET portable

namespace spmul::cpu::portable {

constexpr int lanes = 4, registers = 16;
constexpr bool has_fp16_instructions = false;
using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <class Narrow>
Words load_extended(const Narrow* source) {
  return reinterpret_cast<Words>(Ints{source[0], source[1], source[2], source[3]});
}

template <class Narrow>
void store_narrowed(Narrow* to, Words from) {
  for (int lane = 0; lane < lanes; ++lane) to[lane] = static_cast<Narrow>(from[lane]);
}

inline Floats load_bf16(const std::uint16_t* source) { return reinterpret_cast<Floats>(load_extended(source) << 16); }

inline Words interleave_low(Words a, Words b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
inline Words interleave_high(Words a, Words b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }
inline Words interleave_low_pairs(Words a, Words b) { return __builtin_shufflevector(a, b, 0, 1, 4, 5); }
inline Words interleave_high_pairs(Words a, Words b) { return __builtin_shufflevector(a, b, 2, 3, 6, 7); }
inline Words even_quads(Words a, Words /*b*/) { return a; }
inline Words odd_quads(Words /*a*/, Words b) { return b; }

}  // namespace spmul::cpu::portable

#include "cpu/simd/groups.hpp"
#include "cpu/simd/quantized.hpp"
#include "cpu/simd/wide.hpp"

namespace spmul::cpu::portable {

constinit const Kernels kernels{nullptr, nullptr, wide_kernel, group_kernels, level_kernels};

}  // namespace spmul::cpu::portable
