// 4- and 8-bit weights to and from their dense forms, on all threads.
#pragma once

#include "core/structured/backend.hpp"

namespace spmul::cpu {

void quantize(const View& weight, const PackedView& packed);
void dequantize(const PackedView& packed, const View& weight);

/// `levels` is int8 and 2:4, and `scales` has a column for each scale of a row.
void from_levels(const View& levels, const View& scales, const PackedView& packed);
void to_levels(const PackedView& packed, const View& levels, const View& scales);

[[nodiscard]] bool fit_four_bits(const View& levels);

}  // namespace spmul::cpu
