// Multiples and sums of sparse matrices. Each is worked out in `arithmetic`, and stored as `type`.
#pragma once

#include "api/general/matrix.hpp"

namespace spmul::api {

struct Term {
  spmul_sparse matrix;
  general::Factor factor = general::Factor::one();
};

/// It shares the pattern.
spmul_sparse scaled(const Engine& engine, const Term& term, Type arithmetic, Type type);

/// It lies by rows or by columns as `a` does.
spmul_sparse sum(const Engine& engine, const Term& a, const Term& b, Type arithmetic, Type type);

}  // namespace spmul::api
