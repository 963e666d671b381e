#pragma once

#include <string>

#include "core/general/backend.hpp"

namespace spmul::general {

/// Sparse x dense from a second, packed form of a sparse matrix that is dense enough. Both factors have one type of
/// 16-bit float. The result and c have that type or fp32.
class PackedBackend {
 public:
  struct Choice {
    bool keeps_form = false;  ///< It does not depend on the dense factor.
    bool uses_form = false;
  };

  virtual ~PackedBackend() = default;

  /// These two read only the sizes of a. If its values may change, each product must pack it again.
  [[nodiscard]] virtual Choice choose(Queue queue, const Csr& a, const View& b, bool values_may_change) const = 0;
  [[nodiscard]] virtual std::string explain(Queue queue, const Csr& a, const View& b, bool values_may_change) const = 0;

  [[nodiscard]] virtual std::unique_ptr<Analysis> pack(const Context& context, const Csr& a) const = 0;
  /// With no `form` it packs one of its own, and does not wait.
  virtual void multiply(const Context& context, const Csr& a, const Analysis* form, const View& b,
                        const Scaling& scaling) const = 0;
};

}  // namespace spmul::general
