// 16- and 8-bit floating-point elements, which convert alike on the host and the device.
#pragma once

#include <cmath>

#include "core/arithmetic.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace spmul {

template <class Storage, int ExponentBits>
struct NarrowFloat {
  static constexpr int width = 8 * sizeof(Storage);
  static constexpr int fraction_bits = width - 1 - ExponentBits;
  static constexpr int exponent_bias = (1 << (ExponentBits - 1)) - 1;
  static constexpr std::uint32_t magnitude_mask = (1U << (width - 1)) - 1;
  /// e4m3 spends its top exponent on numbers, all but one NaN.
  static constexpr bool has_infinity = ExponentBits != 4;
  static constexpr std::uint32_t largest_finite =
      has_infinity ? (((1U << ExponentBits) - 1) << fraction_bits) - 1 : magnitude_mask - 1;

  Storage bits;

  NarrowFloat() = default;

  /// Rounds to nearest even. 16-bit types overflow to infinity; 8-bit ones saturate.
  SPMUL_HOST_DEVICE explicit NarrowFloat(float value) : bits(encode(value)) {}

  /// The constants here and in encode are fp32's: 23 bits of fraction, and an exponent bias of 127.
  SPMUL_HOST_DEVICE explicit operator float() const {
    if constexpr (ExponentBits == 8) return bit_cast<float>(std::uint32_t{bits} << 16);
#ifdef __CUDA_ARCH__
    else if constexpr (ExponentBits == 5)
      return __half2float(__ushort_as_half(bits << (16 - width)));
#endif
    else {
      const std::uint32_t magnitude = bits & magnitude_mask;
      // With the fields in fp32's places only the bias differs, for subnormals too.
      constexpr std::uint32_t rebias = (254 - exponent_bias) << 23;
      float value = bit_cast<float>(magnitude << dropped_bits) * bit_cast<float>(std::uint32_t{rebias});
      if (magnitude > largest_finite) value = has_infinity && magnitude == largest_finite + 1 ? INFINITY : NAN;
      return magnitude == bits ? value : -value;
    }
  }

 private:
  static constexpr int dropped_bits = 23 - fraction_bits;

  SPMUL_HOST_DEVICE static Storage encode(float value) {
#ifdef __CUDA_ARCH__
    if constexpr (width == 8)
      return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, has_infinity ? __NV_E5M2 : __NV_E4M3);
    else if constexpr (ExponentBits == 8)
      return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    else
      return __half_as_ushort(__float2half_rn(value));
#else
    if (std::isnan(value)) return magnitude_mask;
    const std::uint32_t sign = bit_cast<std::uint32_t>(value) >> 31 << (width - 1);
    const auto magnitude = bit_cast<std::uint32_t>(std::fabs(value));
    constexpr std::uint32_t rebias = (127 - exponent_bias) << 23;
    if (rebias != 0 && magnitude < rebias + (1U << 23)) {
      // Subnormal: adding a number whose last place is the subnormal step lets the adder do the rounding.
      constexpr std::uint32_t aligner = rebias + ((dropped_bits + 1) << 23);
      return sign | (bit_cast<std::uint32_t>(std::fabs(value) + bit_cast<float>(std::uint32_t{aligner})) - aligner);
    }
    const std::uint32_t half_to_even = (1U << (dropped_bits - 1)) - 1 + (magnitude >> dropped_bits & 1);
    const std::uint32_t rounded = (magnitude - rebias + half_to_even) >> dropped_bits;
    constexpr std::uint32_t limit = width == 8 ? largest_finite : largest_finite + 1;
    return sign | (rounded < limit ? rounded : limit);
#endif
  }
};

using Fp16 = NarrowFloat<std::uint16_t, 5>;
using Bf16 = NarrowFloat<std::uint16_t, 8>;
using Fp8E4M3 = NarrowFloat<std::uint8_t, 4>;
using Fp8E5M2 = NarrowFloat<std::uint8_t, 5>;

template <class T>
inline constexpr bool is_narrow_float = false;
template <class Storage, int ExponentBits>
inline constexpr bool is_narrow_float<NarrowFloat<Storage, ExponentBits>> = true;

}  // namespace spmul
