#pragma once

#include "core/general/backend.hpp"

namespace spmul::reference {

/// Plain loops that give each general sparse operation its meaning. Sums run in the order of the columns.
class GeneralBackend : public general::Backend {
 public:
  using Context = general::Context;
  using Csr = general::Csr;
  using OwnedCsr = general::OwnedCsr;

  [[nodiscard]] OwnedCsr import_arrays(const Context& context, const general::ForeignArrays& arrays) const override;
  void export_indices(const Context& context, const Csr& matrix, const general::ForeignArrays& arrays) const override;
  [[nodiscard]] OwnedCsr from_dense(const Context& context, const View& dense) const override;
  void to_dense(const Context& context, const Csr& matrix, const View& dense,
                general::Factor background) const override;
  [[nodiscard]] OwnedCsr transpose(const Context& context, const Csr& matrix) const override;
  void permute(const Context& context, const general::Permutation& order, Type type, const void* from,
               void* to) const override;
  [[nodiscard]] OwnedCsr add(const Context& context, const Csr& a, const Csr& b) const override;
  [[nodiscard]] OwnedCsr select(const Context& context, const Csr& matrix, std::int64_t* flags) const override;
  void combine(const Context& context, const general::Combination& combination) const override;
  void multiply_dense(const Context& context, const Csr& a, const general::Analysis* analysis, const View& b,
                      const general::Scaling& scaling, const general::Algebra& algebra) const override;
  [[nodiscard]] general::SparseResult multiply_sparse(const Context& context,
                                                      const general::SparseProduct& product) const override;
  [[nodiscard]] general::Buffer multiply_again(const Context& context, const general::SparseProduct& product,
                                               const Csr& pattern, const general::Analysis* plan) const override;
  void sample_dense(const Context& context, const general::Sampling<View>& sampling,
                    const general::Analysis* analysis) const override;
  void sample_sparse(const Context& context, const general::Sampling<Csr>& sampling, const general::Algebra& algebra,
                     std::int64_t* flags) const override;
};

}  // namespace spmul::reference
