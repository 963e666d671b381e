// Training in C++. training.h gives the meaning; here a failure throws spmul::Error.
#pragma once

#include <optional>

#include "spmul/structured.hpp"
#include "spmul/training.h"

namespace spmul {

inline void compress_masked(const Dense& weight, const Dense& mask, const Packed& packed,
                            const std::optional<Packed>& transposed, std::int32_t* overfull, Stream stream = nullptr) {
  const auto second = detail::to_c(transposed.value_or(packed));
  detail::check(spmul_compress_masked(detail::to_c(weight), detail::to_c(mask), detail::to_c(packed),
                                      transposed ? static_cast<const spmul_packed*>(second) : nullptr, overfull,
                                      stream));
}

inline void transpose(const Packed& packed, const std::optional<Packed>& transposed, std::int32_t* overfull,
                      Stream stream = nullptr) {
  const auto second = detail::to_c(transposed.value_or(packed));
  detail::check(spmul_transpose(detail::to_c(packed), transposed ? static_cast<const spmul_packed*>(second) : nullptr,
                                overfull, stream));
}

inline void apply_mask(const Dense& weight, const Dense& mask, const Dense& masked, Stream stream = nullptr) {
  detail::check(spmul_apply_mask(detail::to_c(weight), detail::to_c(mask), detail::to_c(masked), stream));
}

}  // namespace spmul
