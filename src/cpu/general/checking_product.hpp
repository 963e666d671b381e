// The caller's arrays times a vector, with each index checked as it is used. A pass that only checks them would take
// half as long as the product.
#pragma once

#include "core/general/csr.hpp"

namespace spmul::cpu {

/// Both vectors are contiguous, and have the arrays' type, which is its own sum_type. Only compressed arrays may be
/// transposed. At a bad index it returns false, with part of the result written.
[[nodiscard]] bool multiply_while_checking(const general::ForeignArrays& arrays, bool transposed, const void* vector,
                                           void* result);

}  // namespace spmul::cpu
