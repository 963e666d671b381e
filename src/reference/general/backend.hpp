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
  void to_dense(const Context& context, const Csr& matrix, const View& dense) const override;
  [[nodiscard]] OwnedCsr transpose(const Context& context, const Csr& matrix) const override;
  void permute(const Context& context, const general::Permutation& order, Type type, const void* from,
               void* to) const override;
  [[nodiscard]] OwnedCsr add(const Context& context, const Csr& a, const Csr& b) const override;
  void combine(const Context& context, const general::Combination& combination) const override;
  void multiply_dense(const Context& context, const Csr& a, const general::Analysis* analysis, const View& b,
                      const general::Scaling& scaling) const override;
  [[nodiscard]] OwnedCsr multiply_sparse(const Context& context, const Csr& a, const Csr& b, Type type,
                                         std::size_t scratch_bytes) const override;
};

}  // namespace spmul::reference
