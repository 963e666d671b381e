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
  void to_dense(const Context& context, const Csr& matrix, const View& dense) const override;
  [[nodiscard]] OwnedCsr transpose(const Context& context, const Csr& matrix) const override;
  void permute(const Context& context, const general::Permutation& order, Type type, const void* from,
               void* to) const override;
  [[nodiscard]] OwnedCsr add(const Context& context, const Csr& a, const Csr& b) const override;

  // combine.cpp
  void combine(const Context& context, const general::Combination& combination) const override;

  // dense_product.cpp
  [[nodiscard]] std::unique_ptr<Analysis> analyse(const Context& context, const Csr& matrix) const override;
  void multiply_dense(const Context& context, const Csr& a, const Analysis* analysis, const View& b,
                      const general::Scaling& scaling) const override;

  // sparse_product.cpp
  [[nodiscard]] OwnedCsr multiply_sparse(const Context& context, const Csr& a, const Csr& b, Type type,
                                         std::size_t scratch_bytes) const override;

  // backend.cpp
  [[nodiscard]] Allocator allocator(const Allocator& offered) const override;
};

}  // namespace spmul::cpu
