// Conversion to the 8-bit types in C++. quantize.h gives the meaning; here a failure throws spmul::Error.
#pragma once

#include "spmul/base.hpp"
#include "spmul/quantize.h"

namespace spmul {

inline void quantize_rows(const Dense& x, const Dense& quantized, const Dense& scales, Stream stream = nullptr) {
  detail::check(spmul_quantize_rows(detail::to_c(x), detail::to_c(quantized), detail::to_c(scales), stream));
}

}  // namespace spmul
