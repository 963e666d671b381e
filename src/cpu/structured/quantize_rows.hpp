#pragma once

#include "core/structured/row_quantization.hpp"

namespace spmul::cpu {

void quantize_rows(const RowQuantization& call);

}  // namespace spmul::cpu
