// A weight's format is a type, and this file alone works out which. Other code overloads on that type, or uses what
// every format has: bytes(), group() and visit_elements().
#pragma once

#include <variant>

#include "core/structured/formats/quantized.hpp"
#include "core/structured/formats/two_four.hpp"

namespace spmul {

using AnyFormat = std::variant<TwoFour, Quantized>;

/// Calls `visit` with the weight as its format's type.
template <class Visit>
decltype(auto) visit_format(const PackedView& weight, Visit visit) {
  return std::visit(visit, weight.bits != 0 ? AnyFormat(Quantized{weight}) : AnyFormat(TwoFour{weight}));
}

/// From the start of the first batch to the end of the last.
inline std::int64_t packed_extent(const PackedView& weight) {
  return (weight.batches - 1) * weight.batch_bytes + visit_format(weight, [](auto packed) { return packed.bytes(); });
}

}  // namespace spmul
