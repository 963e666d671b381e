// The caller's index arrays.
#pragma once

#include "core/general/csr.hpp"

namespace spmul::cpu {

/// Calls function(pointer) with the indices in their own type.
template <class Function>
auto visit_indices(const general::Indices& indices, Function function) {
  if (indices.is_wide) return function(static_cast<const std::int64_t*>(indices.data));
  return function(static_cast<const std::int32_t*>(indices.data));
}

/// Refuses the first bad one, `major` before `minor`.
void check_indices(const general::ForeignArrays& arrays);

}  // namespace spmul::cpu
