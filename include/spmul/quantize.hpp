// Quantization in C++. quantize.h gives the meaning; here a failure throws spmul::Error.
#pragma once

#include "spmul/quantize.h"
#include "spmul/structured.hpp"

namespace spmul {

inline void quantize_rows(const Dense& x, const Dense& quantized, const Dense& scales, Stream stream = nullptr) {
  detail::check(spmul_quantize_rows(detail::to_c(x), detail::to_c(quantized), detail::to_c(scales), stream));
}

inline void from_levels(const Dense& levels, const Dense& scales, const Packed& packed) {
  detail::check(spmul_from_levels(detail::to_c(levels), detail::to_c(scales), detail::to_c(packed)));
}

inline void to_levels(const Packed& packed, const Dense& levels, const Dense& scales) {
  detail::check(spmul_to_levels(detail::to_c(packed), detail::to_c(levels), detail::to_c(scales)));
}

}  // namespace spmul
