// Turns arrays of any rank into the batches of matrices that the library takes, without copying them.
#pragma once

#include <span>

#include "array.hpp"

namespace spmul::python {

/// Walks operands that have one shape but for their last `inner` axes. The leading axes are merged wherever every
/// operand allows it. What then exceeds the one batch axis of a call becomes several calls.
class Slices {
 public:
  /// Rewrites the operands, each to [outer axes..., batches, inner axes...].
  Slices(std::span<Strided*> operands, int inner);

  /// Moves the longest leading axis along which all of `constant` stay the same behind the batches, as one more inner
  /// axis. If there is no such axis, the new one has size 1.
  void choose_inner_axis(std::span<const Strided* const> constant);

  /// How many calls cover the operands.
  [[nodiscard]] std::int64_t count() const;

  /// An operand's part in one of the calls: [batches, inner axes...].
  [[nodiscard]] Strided slice(const Strided& operand, std::int64_t index) const;

 private:
  [[nodiscard]] int leading() const { return operands_[0]->ndim() - inner_; }

  std::span<Strided*> operands_;
  int inner_;
};

/// The library sees one slice at a time, so these make its checks of overlap for an output that takes several calls.
void require_distinct_elements(const Strided& output);
void require_apart(const Strided& output, const Strided& input);

}  // namespace spmul::python
