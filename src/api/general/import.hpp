#pragma once

#include "api/general/matrix.hpp"

namespace spmul::api {

/// A matrix with its own copy of the caller's entries, or of their transpose.
spmul_sparse import_matrix(const Engine& engine, const general::ForeignArrays& arrays, bool transposed);

}  // namespace spmul::api
