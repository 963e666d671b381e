// From a run-time element type to C++ values.
#pragma once

#include "core/narrow_float.hpp"
#include "spmul/base.hpp"

namespace spmul {

constexpr bool is_complex(Type type) { return type == Type::complex64 || type == Type::complex128; }
constexpr bool is_fp8(Type type) { return type == Type::fp8_e4m3 || type == Type::fp8_e5m2; }

/// The types that a 2:4 weight can have.
constexpr bool is_weight_type(Type type) {
  return type == Type::fp16 || type == Type::bf16 || type == Type::fp32 || type == Type::int8 || is_fp8(type);
}

/// Calls `function.template operator()<T>()` with the C++ type of a weight's elements.
template <class Function>
constexpr decltype(auto) visit_weight_type(Type type, Function&& function) {
  switch (type) {
    case Type::int8: return function.template operator()<std::int8_t>();
    case Type::fp8_e4m3: return function.template operator()<Fp8E4M3>();
    case Type::fp8_e5m2: return function.template operator()<Fp8E5M2>();
    case Type::fp16: return function.template operator()<Fp16>();
    case Type::bf16: return function.template operator()<Bf16>();
    default: return function.template operator()<float>();
  }
}

/// The inverse of visit_weight_type.
template <class T>
inline constexpr Type weight_type_of = std::is_same_v<T, std::int8_t> ? Type::int8
                                       : std::is_same_v<T, Fp8E4M3>   ? Type::fp8_e4m3
                                       : std::is_same_v<T, Fp8E5M2>   ? Type::fp8_e5m2
                                       : std::is_same_v<T, Fp16>      ? Type::fp16
                                       : std::is_same_v<T, Bf16>      ? Type::bf16
                                                                      : Type::fp32;

/// The unsigned integer as wide as T.
template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 1, std::uint8_t, std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>>;

template <class Real, class T>
SPMUL_HOST_DEVICE Real widen(T value) {
  if constexpr (is_narrow_float<T>)
    return static_cast<Real>(static_cast<float>(value));
  else
    return static_cast<Real>(value);
}

/// Element `index` of an array of any real type.
template <class Real>
SPMUL_HOST_DEVICE Real load_real(const void* data, Type type, std::int64_t index) {
  switch (type) {
    case Type::boolean: return static_cast<const std::uint8_t*>(data)[index] != 0 ? 1 : 0;
    case Type::int8: return widen<Real>(static_cast<const std::int8_t*>(data)[index]);
    case Type::int16: return widen<Real>(static_cast<const std::int16_t*>(data)[index]);
    case Type::int32: return widen<Real>(static_cast<const std::int32_t*>(data)[index]);
    case Type::int64: return widen<Real>(static_cast<const std::int64_t*>(data)[index]);
    case Type::uint8: return widen<Real>(static_cast<const std::uint8_t*>(data)[index]);
    case Type::uint16: return widen<Real>(static_cast<const std::uint16_t*>(data)[index]);
    case Type::uint32: return widen<Real>(static_cast<const std::uint32_t*>(data)[index]);
    case Type::uint64: return widen<Real>(static_cast<const std::uint64_t*>(data)[index]);
    case Type::fp8_e4m3: return widen<Real>(static_cast<const Fp8E4M3*>(data)[index]);
    case Type::fp8_e5m2: return widen<Real>(static_cast<const Fp8E5M2*>(data)[index]);
    case Type::fp16: return widen<Real>(static_cast<const Fp16*>(data)[index]);
    case Type::bf16: return widen<Real>(static_cast<const Bf16*>(data)[index]);
    case Type::fp64: return widen<Real>(static_cast<const double*>(data)[index]);
    default: return widen<Real>(static_cast<const float*>(data)[index]);
  }
}

/// Rounds to nearest even. Integers saturate, and NaN becomes their 0.
template <class T, class Real>
SPMUL_HOST_DEVICE T narrow(Real value) {
  if constexpr (std::is_integral_v<T>) {
    constexpr std::int64_t highest = (std::int64_t{1} << (8 * sizeof(T) - 1)) - 1;
    if (value >= static_cast<Real>(highest)) return highest;
    if (value > static_cast<Real>(-highest - 1)) return static_cast<T>(std::rint(value));
    return value < 0 ? -highest - 1 : 0;
  } else {
    return static_cast<T>(static_cast<float>(value));
  }
}

/// Writes element `index` of an array of any type that a 2:4 product can have.
template <class Real>
SPMUL_HOST_DEVICE void store_real(void* data, Type type, std::int64_t index, Real value) {
  switch (type) {
    case Type::int8: static_cast<std::int8_t*>(data)[index] = narrow<std::int8_t>(value); break;
    case Type::int32: static_cast<std::int32_t*>(data)[index] = narrow<std::int32_t>(value); break;
    case Type::fp8_e4m3: static_cast<Fp8E4M3*>(data)[index] = narrow<Fp8E4M3>(value); break;
    case Type::fp8_e5m2: static_cast<Fp8E5M2*>(data)[index] = narrow<Fp8E5M2>(value); break;
    case Type::fp16: static_cast<Fp16*>(data)[index] = narrow<Fp16>(value); break;
    case Type::bf16: static_cast<Bf16*>(data)[index] = narrow<Bf16>(value); break;
    default: static_cast<float*>(data)[index] = narrow<float>(value); break;
  }
}

}  // namespace spmul
