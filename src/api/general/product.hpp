// A checked general product, and its reduction to the operations of a back end.
#pragma once

#include "api/general/matrix.hpp"

namespace spmul::api {

/// A sparse or a dense operand, with its operation applied.
struct Input {
  spmul_sparse sparse{};
  View dense{};
  bool conjugate_dense = false;

  [[nodiscard]] bool is_sparse() const { return sparse.storage != nullptr; }
  [[nodiscard]] Type type() const { return is_sparse() ? sparse.type() : dense.type; }
  [[nodiscard]] std::int64_t rows() const { return is_sparse() ? sparse.rows() : dense.rows; }
  [[nodiscard]] std::int64_t cols() const { return is_sparse() ? sparse.cols() : dense.cols; }
  [[nodiscard]] Input transposed() const { return {sparse.with(SPMUL_TRANSPOSE), dense.transposed(), conjugate_dense}; }
};

struct GeneralProduct {
  Input a, b;
  std::optional<Input> c;  ///< Only if beta is not zero.
  general::Factor alpha, beta;
  Type compute_type{}, scaling_type{}, result_type{};
  std::size_t scratch_bytes = 0;
  Stream stream = nullptr;
  general::Algebra algebra{};
  std::optional<spmul_sparse> mask{};
  bool is_one_off = false;

  [[nodiscard]] Storage& first_sparse() const { return *(a.is_sparse() ? a : b).sparse.storage; }
};

void multiply_into(const GeneralProduct& product, const View& out);
/// The kernel that multiply_into would run, and why.
std::string explain_product(const GeneralProduct& product, const View& out);
spmul_sparse multiply_into_sparse(const GeneralProduct& product);

/// A B in `type`, for two sparse factors, with the semiring and the mask but no scaling.
spmul_sparse multiply_both_sparse(const Engine& engine, const GeneralProduct& product, Type type);

}  // namespace spmul::api
