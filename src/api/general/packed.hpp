// Sparse x dense from the sparse matrix's packed form, where a back end has one.
#pragma once

#include <string>

#include "api/general/matrix.hpp"

namespace spmul::api {

/// Returns false, with nothing written, if the product is one for the CSR kernels.
bool multiply_packed(const Engine& engine, const spmul_sparse& a, const View& b, const general::Scaling& scaling);

/// The kernel that a product with a result of `type` takes, and why. It makes no form.
std::string explain_packing(const Engine& engine, const spmul_sparse& a, const View& b, Type type);

}  // namespace spmul::api
