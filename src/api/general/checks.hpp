// Checks of the arguments that general sparse calls share.
#pragma once

#include "api/general/matrix.hpp"
#include "api/operand.hpp"

namespace spmul::api {

Type check_general_type(spmul_type type, const char* name);
void check_operation(spmul_operation operation, const char* name);
void require_same_kind_cast(Type from, Type to, const char* name);

/// Narrows check_input's or check_output's outcome to a single matrix of a general type.
DenseOperand require_general(const DenseOperand& operand);

/// The caller's arrays by rows: those of CSC describe the transpose.
struct ArraysOperand {
  general::ForeignArrays arrays;
  bool transposed = false;
  std::array<Footprint, 3> footprints;

  [[nodiscard]] Device device() const { return footprints[0].device; }
};

ArraysOperand check_arrays(const spmul_sparse_arrays* arrays);

/// For checks of the device: the memory is the library's own, and so overlaps nothing.
inline Footprint footprint_of(const spmul_sparse& matrix, const char* name) { return {name, matrix.storage->device()}; }

}  // namespace spmul::api
