// Descriptors and pointers as the operands of spmul.
#pragma once

#include "objects.hpp"

namespace spmul::dropin {

/// The interface never says how large a buffer is.
inline constexpr std::size_t unknown_bytes = std::numeric_limits<std::size_t>::max();

inline Matrix apply_op(cusparseOperation_t op, const Matrix& matrix, const char* name) {
  require(op == CUSPARSE_OPERATION_NON_TRANSPOSE || op == CUSPARSE_OPERATION_TRANSPOSE, name, " is ", op,
          "; expected CUSPARSE_OPERATION_NON_TRANSPOSE or CUSPARSE_OPERATION_TRANSPOSE");
  return op == CUSPARSE_OPERATION_TRANSPOSE ? matrix.transposed() : matrix;
}

/// A batch stride of 0 makes one matrix serve every batch.
inline std::int64_t distinct_batches(const Matrix& matrix) { return matrix.batch_stride == 0 ? 1 : matrix.batches; }

inline spmul_dense dense_operand(const Matrix& matrix, const void* data, spmul_device device) {
  return {.data = const_cast<void*>(data),
          .bytes = unknown_bytes,
          .type = matrix.type,
          .device = device,
          .rows = matrix.rows,
          .cols = matrix.cols,
          .row_stride = matrix.is_row_major ? matrix.ld : 1,
          .col_stride = matrix.is_row_major ? 1 : matrix.ld,
          .batches = distinct_batches(matrix),
          .batch_stride = matrix.batch_stride};
}

/// `weight` is [out, in]. Compressed batches lie back to back.
inline spmul_packed packed_operand(const Matrix& weight, const void* data, spmul_device device) {
  return {.data = const_cast<void*>(data),
          .bytes = unknown_bytes,
          .type = weight.type,
          .device = device,
          .pattern = weight.type == SPMUL_FP32 ? SPMUL_PATTERN_1_2 : SPMUL_PATTERN_2_4,
          .rows = weight.rows,
          .cols = weight.cols,
          .batches = distinct_batches(weight)};
}

}  // namespace spmul::dropin
