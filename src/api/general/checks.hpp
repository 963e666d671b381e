// Checks of the arguments that general sparse calls share.
#pragma once

#include "api/general/product.hpp"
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

/// The back end and the allocator that the options of a new matrix name.
Engine check_sparse_options(Device device, const spmul_sparse_options* given);

/// One value for each of a pattern's entries, as a row.
View check_values(const DenseOperand& values, const spmul_sparse& pattern);

struct CheckedInput {
  Input input;
  DenseOperand memory;  ///< A sparse input has no view here.

  [[nodiscard]] Shape shape() const { return {1, input.rows(), input.cols()}; }
};

CheckedInput check_matrix(const spmul_operand* given, const char* name);

/// Refuses an output that overlaps it.
void require_disjoint(const DenseOperand& output, const CheckedInput& input);

/// They must lie on one device, and have a product, whose shape is returned.
Shape check_factors(const CheckedInput& a, const CheckedInput& b);

struct CheckedScalar {
  general::Factor factor;
  general::Kind kind = general::Kind::boolean;  ///< 0 and 1 fit every type.
};

CheckedScalar check_scalar(const spmul_scalar& scalar, const char* name, general::Factor otherwise);

inline Shape shape_of(const spmul_sparse& matrix) { return {1, matrix.rows(), matrix.cols()}; }

/// Only values that the caller lent can overlap anything.
Footprint footprint_of(const spmul_sparse& matrix, const char* name);

}  // namespace spmul::api
