// The arithmetic of spmul_quantize_rows. Every back end uses it, so all give the same numbers.
#pragma once

#include <cfloat>

#include "core/structured/group_rules.hpp"

namespace spmul {

/// The checked operands. There is at least one row.
struct RowQuantization {
  View x, quantized, scales;
};

/// The largest finite values of int8, e4m3 and e5m2.
template <class Narrow>
inline constexpr float largest_value = std::is_integral_v<Narrow>        ? 127
                                       : std::is_same_v<Narrow, Fp8E4M3> ? 448
                                                                         : 57344;

/// The scale of a row, from the largest magnitude_key of its values. Keys are used because they do not drop a NaN.
template <class Wide, class Narrow>
SPMUL_HOST_DEVICE float row_scale(std::uint32_t largest_key) {
  if (largest_key == 0) return 1;
  const float scale = widen<float>(bit_cast<Wide>(static_cast<BitsOf<Wide>>(largest_key))) / largest_value<Narrow>;
  return scale < FLT_MIN ? FLT_MIN : scale;  // The reciprocal of a subnormal may be infinite.
}

template <class Narrow, class Wide>
SPMUL_HOST_DEVICE Narrow quantize_value(Wide value, float reciprocal_scale) {
  const float scaled = widen<float>(value) * reciprocal_scale;
  if constexpr (std::is_integral_v<Narrow>) {
    // The scale keeps it in range, and NaN becomes 0.
#ifdef __CUDA_ARCH__
    return static_cast<Narrow>(__float2int_rn(scaled));
#else
    // At 1.5 * 2^23 a float's last place is 1, so the sum rounds to an integer. Unlike rint, it vectorises on any CPU.
    constexpr float rounder = 12582912;
    return static_cast<Narrow>(bit_cast<std::uint32_t>((std::isnan(scaled) ? 0 : scaled) + rounder));
#endif
  } else {
    return narrow<Narrow>(scaled);
  }
}

/// Calls `function.template operator()<Wide, Narrow>()` with the C++ types of x and of its quantized form.
template <class Function>
void visit_types(const RowQuantization& call, Function&& function) {
  visit_weight_type(call.x.type, [&]<class Wide>() {
    visit_weight_type(call.quantized.type, [&]<class Narrow>() {
      if constexpr (sizeof(Wide) > 1 && sizeof(Narrow) == 1) function.template operator()<Wide, Narrow>();
    });
  });
}

}  // namespace spmul
