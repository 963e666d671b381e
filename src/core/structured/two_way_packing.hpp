// Packing a weight and its transpose at once, as the back ends see it.
#pragma once

#include "core/structured/formats/two_four.hpp"
#include "spmul/training.h"

namespace spmul {

/// The source is `weight` under `mask`, or else the nonzeros of `source`.
struct TwoWayPacking {
  View weight{}, mask{};
  TwoFour source{};
  /// Both have their shapes. One that has no data is checked, but not written.
  TwoFour packed{}, transposed{};
  std::int32_t* overfull = nullptr;
};

/// Makes a row's first value NaN. Set bits are that in each floating-point type.
SPMUL_HOST_DEVICE void spoil_row(const TwoFour& packed, std::int64_t batch, std::int64_t row) {
  memset(packed.values(batch, row), 0xFF, size_of(packed.type));
}

}  // namespace spmul
