// The GPU's side of general::Backend, which describes each function. The context's GPU must be the current one.
#pragma once

#include "cuda/general/memory.hpp"

namespace spmul::general::device {

OwnedCsr import_arrays(const Context& context, const ForeignArrays& arrays);
OwnedCsr transpose(const Context& context, const Csr& matrix);
OwnedCsr add(const Context& context, const Csr& a, const Csr& b);

void export_indices(const Context& context, const Csr& matrix, const ForeignArrays& arrays);
OwnedCsr from_dense(const Context& context, const View& dense);
void to_dense(const Context& context, const Csr& matrix, const View& dense);
void permute(const Context& context, const Permutation& order, Type type, const void* from, void* to);
void combine(const Context& context, const Combination& combination);

std::unique_ptr<Analysis> analyse(const Context& context, const Csr& matrix);
/// For one column of b, null values in `a` stand for ones.
void multiply_dense(const Context& context, const Csr& a, const Analysis& analysis, const View& b,
                    const Scaling& scaling);

OwnedCsr multiply_sparse(const Context& context, const Csr& a, const Csr& b, Type type, std::size_t scratch_bytes);

}  // namespace spmul::general::device
