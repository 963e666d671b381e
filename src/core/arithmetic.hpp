// Integer helpers for host and device code.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define SPMUL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SPMUL_HOST_DEVICE inline
#endif

namespace spmul {

template <class T>
SPMUL_HOST_DEVICE constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SPMUL_HOST_DEVICE constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

SPMUL_HOST_DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// std::bit_cast, which nvcc does not offer to device code.
template <class To, class From>
SPMUL_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace spmul
