// Single instructions that CUDA C++ has no name for, or wraps in handling of subnormals that we do not need.
#pragma once

#include <cstdint>

namespace spmul::ptx {

__device__ __forceinline__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// The bits of an fp32 or int32 number as fp32, with no branch.
__device__ __forceinline__ float to_float(std::uint32_t bits, bool is_integer) {
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p cvt.rn.f32.s32 %0, %0; }" : "+r"(bits) : "r"(int{is_integer}));
  return __uint_as_float(bits);
}

/// Rounds two numbers to bf16 or fp16, with no branch.
__device__ __forceinline__ std::uint32_t round_pair(float low, float high, bool to_bf16) {
  std::uint32_t pair;
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; cvt.rn.f16x2.f32 %0, %2, %1; @p cvt.rn.bf16x2.f32 %0, %2, %1; }"
      : "=&r"(pair)
      : "f"(low), "f"(high), "r"(int{to_bf16}));
  return pair;
}

/// (bits & mask) ^ flip. Given two constants, the compiler would spend an instruction on each.
__device__ __forceinline__ std::uint32_t mask_and_flip(std::uint32_t bits, std::uint32_t mask, std::uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

}  // namespace spmul::ptx
