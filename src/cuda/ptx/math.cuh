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

/// (bits & mask) ^ flip. Given two constants, the compiler would spend an instruction on each.
__device__ __forceinline__ std::uint32_t mask_and_flip(std::uint32_t bits, std::uint32_t mask, std::uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

}  // namespace spmul::ptx
