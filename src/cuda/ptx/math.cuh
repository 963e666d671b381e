// Single instructions that CUDA C++ has no name for, or wraps in handling of subnormals that we do not need.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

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

/// To nearest even, in the low byte. It saturates, and NaN becomes 0.
__device__ __forceinline__ std::uint32_t round_to_int8(float x) {
  std::uint32_t bits;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

/// Rounds two numbers to bf16 or fp16, with no branch.
__device__ __forceinline__ std::uint32_t round_pair(float low, float high, bool to_bf16) {
  std::uint32_t as_bf16, as_fp16;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(as_bf16) : "f"(low), "f"(high));
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(as_fp16) : "f"(low), "f"(high));
  return to_bf16 ? as_bf16 : as_fp16;
}

/// The reverse, with no branch either.
__device__ __forceinline__ float widen_half(std::uint16_t half, bool from_bf16) {
  float from_fp16;
  asm("cvt.f32.f16 %0, %1;" : "=f"(from_fp16) : "h"(half));
  return from_bf16 ? __uint_as_float(std::uint32_t{half} << 16) : from_fp16;
}

/// Two fp8 numbers as fp16, exactly. Before Ada, the toolkit converts in hundreds of instructions.
template <__nv_fp8_interpretation_t Format>
__device__ __forceinline__ std::uint32_t widen_pair(std::uint16_t pair) {
#if __CUDA_ARCH__ >= 890
  const __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2(pair, Format);
#else
  const std::uint32_t high_bytes = __byte_perm(pair, 0, 0x1404);
  if (Format == __NV_E5M2) return high_bytes;
  // e4m3's exponent is a bit shorter, and its bias 8 lower. Only its NaN carries into fp16's spare bit.
  const std::uint32_t magnitudes = (high_bytes & 0x7F007F00) >> 1, nans = (magnitudes + 0x00800080) & 0x40004000;
  const std::uint32_t bits = (high_bytes & 0x80008000) | magnitudes | nans;
  const __half2_raw wide = __hmul2_rn(
      __half2_raw{static_cast<std::uint16_t>(bits), static_cast<std::uint16_t>(bits >> 16)}, __float2half2_rn(256));
#endif
  return wide.x | std::uint32_t{wide.y} << 16;
}

/// An 8x8 matrix of 16-bit elements, of which lane 4i + j holds columns 2j and 2j + 1 of row i.
__device__ __forceinline__ std::uint32_t transposed(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// (bits & mask) ^ flip, whose truth table is 0x6A. The compiler would spend an instruction on each constant.
__device__ __forceinline__ std::uint32_t mask_and_flip(std::uint32_t bits, std::uint32_t mask, std::uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

/// Unlike threadIdx, this keeps the compiler from moving what follows from it out of a loop, where it would hold
/// registers throughout.
__device__ __forceinline__ unsigned lane_here() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

/// Makes the compiler work a value out here. It might otherwise do so after a wait or a wgmma's fence, or again in each
/// iteration of a loop.
template <class T>
__device__ __forceinline__ void materialize(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

}  // namespace spmul::ptx
