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
  std::uint32_t as_bf16, as_fp16;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(as_bf16) : "f"(low), "f"(high));
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(as_fp16) : "f"(low), "f"(high));
  return to_bf16 ? as_bf16 : as_fp16;
}

/// An 8x8 matrix of 16-bit elements, of which lane 4i + j holds columns 2j and 2j + 1 of row i.
__device__ __forceinline__ std::uint32_t transposed(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// (bits & mask) ^ flip. Given two constants, the compiler would spend an instruction on each.
__device__ __forceinline__ std::uint32_t mask_and_flip(std::uint32_t bits, std::uint32_t mask, std::uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

/// Has a value computed here and once: not after a wait or a wgmma's fence, nor again in each turn of a loop.
template <class T>
__device__ __forceinline__ void settle(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

}  // namespace spmul::ptx
