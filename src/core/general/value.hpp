// The C++ types of elements and of their sums, for host and device code.
#pragma once

#include "core/general/types.hpp"

namespace spmul::general {

/// Aligned as its parts are, like NumPy's. It multiplies by the plain formula.
template <class Real>
struct Complex {
  Real real, imag;

  SPMUL_HOST_DEVICE friend Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
  SPMUL_HOST_DEVICE friend Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  SPMUL_HOST_DEVICE Complex& operator+=(Complex other) { return *this = *this + other; }
};

/// Any byte but 0 is true.
struct Bool {
  std::uint8_t byte;
};

template <class T>
inline constexpr bool is_complex_value = false;
template <class Real>
inline constexpr bool is_complex_value<Complex<Real>> = true;

/// The C++ form of sum_type.
template <class T>
using SumOf = std::conditional_t<is_narrow_float<T>, float, std::conditional_t<(sizeof(T) < 4), std::uint32_t, T>>;

template <class T>
SPMUL_HOST_DEVICE SumOf<T> to_sum(T value) {
  if constexpr (std::is_same_v<T, Bool>)
    return value.byte != 0 ? 1 : 0;
  else
    return static_cast<SumOf<T>>(value);
}

template <class T>
SPMUL_HOST_DEVICE T from_sum(SumOf<T> sum) {
  if constexpr (std::is_same_v<T, Bool>)
    return {static_cast<std::uint8_t>(sum != 0)};
  else
    return static_cast<T>(sum);
}

/// Calls `function.template operator()<T>()` for a type that is its own sum_type. Signed integers come as unsigned
/// ones, whose sums and products have the same bits and may wrap.
template <class Function>
decltype(auto) visit_sum_type(Type type, Function&& function) {
  switch (type) {
    case Type::int32:
    case Type::uint32: return function.template operator()<std::uint32_t>();
    case Type::int64:
    case Type::uint64: return function.template operator()<std::uint64_t>();
    case Type::fp64: return function.template operator()<double>();
    case Type::complex64: return function.template operator()<Complex<float>>();
    case Type::complex128: return function.template operator()<Complex<double>>();
    default: return function.template operator()<float>();
  }
}

/// The same for any element type.
template <class Function>
decltype(auto) visit_element_type(Type type, Function&& function) {
  switch (type) {
    case Type::boolean: return function.template operator()<Bool>();
    case Type::int8:
    case Type::uint8: return function.template operator()<std::uint8_t>();
    case Type::int16:
    case Type::uint16: return function.template operator()<std::uint16_t>();
    case Type::fp16: return function.template operator()<Fp16>();
    case Type::bf16: return function.template operator()<Bf16>();
    default: return visit_sum_type(type, function);
  }
}

/// Element `index` of an array, as a std::uint64_t (for bool and integers, sign-extended), a double (for those and
/// reals) or a Complex<double> (for all).
template <class Wide>
SPMUL_HOST_DEVICE Wide load_wide(const void* data, Type type, std::int64_t index) {
  if constexpr (is_complex_value<Wide>) {
    if (type == Type::complex128) return static_cast<const Wide*>(data)[index];
    if (type != Type::complex64) return {load_real<double>(data, type, index), 0};
    const auto value = static_cast<const Complex<float>*>(data)[index];
    return {value.real, value.imag};
  } else {
    return load_real<Wide>(data, type, index);
  }
}

/// Writes element `index` of an array of no lower a kind than `value`. Integers wrap.
template <class Wide>
SPMUL_HOST_DEVICE void store_wide(void* data, Type type, std::int64_t index, Wide value) {
  if constexpr (is_complex_value<Wide>) {
    if (type == Type::complex128) {
      static_cast<Wide*>(data)[index] = value;
    } else {
      static_cast<Complex<float>*>(data)[index] = {static_cast<float>(value.real), static_cast<float>(value.imag)};
    }
  } else if constexpr (std::is_integral_v<Wide>) {
    switch (size_of(type)) {
      case 1: static_cast<std::uint8_t*>(data)[index] = type == Type::boolean ? value != 0 : value; break;
      case 2: static_cast<std::uint16_t*>(data)[index] = value; break;
      case 4: static_cast<std::uint32_t*>(data)[index] = value; break;
      default: static_cast<std::uint64_t*>(data)[index] = value; break;
    }
  } else {
    switch (type) {
      case Type::fp16: static_cast<Fp16*>(data)[index] = Fp16(static_cast<float>(value)); break;
      case Type::bf16: static_cast<Bf16*>(data)[index] = Bf16(static_cast<float>(value)); break;
      case Type::fp32: static_cast<float*>(data)[index] = static_cast<float>(value); break;
      case Type::fp64: static_cast<double*>(data)[index] = value; break;
      default: store_wide(data, type, index, Complex<double>{value, 0}); break;
    }
  }
}

/// Negative zero is zero, and NaN is not.
SPMUL_HOST_DEVICE bool is_nonzero(const void* data, Type type, std::int64_t index) {
  const auto value = load_wide<Complex<double>>(data, type, index);
  return value.real != 0 || value.imag != 0;
}

}  // namespace spmul::general
