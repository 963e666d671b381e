// The GPU's side of general::Backend, which describes each function. The context's GPU must be the current one.
#pragma once

#include "cuda/general/memory.hpp"

namespace spmul::general::device {

OwnedCsr import_arrays(const Context& context, const ForeignArrays& arrays);
OwnedCsr transpose(const Context& context, const Csr& matrix);
OwnedCsr add(const Context& context, const Csr& a, const Csr& b, const Algebra& algebra);

void export_indices(const Context& context, const Csr& matrix, const ForeignArrays& arrays);
OwnedCsr from_dense(const Context& context, const View& dense);
void to_dense(const Context& context, const Csr& matrix, const View& dense, Factor background);
OwnedCsr select(const Context& context, const Csr& matrix, std::int64_t* flags);
void permute(const Context& context, const Permutation& order, Type type, const void* from, void* to);
void combine(const Context& context, const Combination& combination);

std::unique_ptr<Analysis> analyse(const Context& context, const Csr& matrix);
/// For one column of b, null values in `a` leave the elements of b as they are.
void multiply_dense(const Context& context, const Csr& a, const Analysis& analysis, const View& b,
                    const Scaling& scaling, const Algebra& algebra);
void sample_dense(const Context& context, const Sampling<View>& sampling, const Analysis& analysis);

SparseResult multiply_sparse(const Context& context, const SparseProduct& product);
Buffer multiply_again(const Context& context, const SparseProduct& product, const Csr& pattern, const Analysis& plan);
void sample_sparse(const Context& context, const Sampling<Csr>& sampling, const Algebra& algebra, std::int64_t* flags);

}  // namespace spmul::general::device
