// The CPU's general sparse back end. core/general/backend.hpp gives each operation's meaning.
#pragma once

#include "core/general/backend.hpp"

namespace spmul::cpu {

class GeneralBackend final : public general::Backend {
 public:
  using Analysis = general::Analysis;
  using Context = general::Context;
  using Csr = general::Csr;
  using OwnedCsr = general::OwnedCsr;

  // import.cpp
  [[nodiscard]] OwnedCsr import_arrays(const Context& context, const general::ForeignArrays& arrays) const override;

  // convert.cpp
  void export_indices(const Context& context, const Csr& matrix, const general::ForeignArrays& arrays) const override;
  [[nodiscard]] OwnedCsr from_dense(const Context& context, const View& dense) const override;
  void to_dense(const Context& context, const Csr& matrix, const View& dense,
                general::Factor background) const override;
  [[nodiscard]] OwnedCsr transpose(const Context& context, const Csr& matrix) const override;
  void permute(const Context& context, const general::Permutation& order, Type type, const void* from,
               void* to) const override;
  [[nodiscard]] OwnedCsr add(const Context& context, const Csr& a, const Csr& b) const override;
  [[nodiscard]] OwnedCsr select(const Context& context, const Csr& matrix, std::int64_t* flags) const override;

  // combine.cpp
  void combine(const Context& context, const general::Combination& combination) const override;

  // dense_product.cpp
  [[nodiscard]] std::unique_ptr<Analysis> analyse(const Context& context, const Csr& matrix) const override;
  void multiply_dense(const Context& context, const Csr& a, const Analysis* analysis, const View& b,
                      const general::Scaling& scaling, const general::Algebra& algebra) const override;

  // sparse_product.cpp
  [[nodiscard]] general::SparseResult multiply_sparse(const Context& context,
                                                      const general::SparseProduct& product) const override;
  [[nodiscard]] general::Buffer multiply_again(const Context& context, const general::SparseProduct& product,
                                               const Csr& pattern, const Analysis* plan) const override;

  // sampling.cpp
  void sample_dense(const Context& context, const general::Sampling<View>& sampling,
                    const Analysis* analysis) const override;
  void sample_sparse(const Context& context, const general::Sampling<Csr>& sampling, const general::Algebra& algebra,
                     std::int64_t* flags) const override;

  // in_place.cpp
  [[nodiscard]] bool multiply_arrays(const Context& context, const general::ForeignArrays& a, bool transposed,
                                     const View& b, const View& out) const override;

  // backend.cpp
  [[nodiscard]] Allocator allocator(const Allocator& offered) const override;
};

}  // namespace spmul::cpu
