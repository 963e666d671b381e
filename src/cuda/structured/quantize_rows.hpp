#pragma once

#include "core/structured/row_quantization.hpp"

namespace spmul::cuda {

void quantize_rows(Queue queue, const RowQuantization& call);

}  // namespace spmul::cuda
