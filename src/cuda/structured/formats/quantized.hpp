// What launch_compress and launch_expand do for 4- and 8-bit weights.
#pragma once

#include "core/structured/formats/two_four.hpp"
#include "core/view.hpp"

namespace spmul::cuda {

/// Writes nothing if `veto` is given and holds a bad group.
void launch_quantize(Queue queue, const View& weight, const PackedView& packed, const std::int64_t* veto);
void launch_dequantize(Queue queue, const PackedView& packed, const View& weight);

}  // namespace spmul::cuda
