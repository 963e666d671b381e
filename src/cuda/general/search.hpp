#pragma once

#include "core/general/csr.hpp"

namespace spmul::general::device {

/// The first index in [begin, end) at which `holds` is false, or `end`. It must be false from there on.
template <class Index, class Predicate>
SPMUL_HOST_DEVICE Index first_failing(Index begin, std::type_identity_t<Index> end, Predicate holds) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (holds(middle))
      begin = middle + 1;
    else
      end = middle;
  }
  return begin;
}

/// The range i in [begin, end) for which starts[i] <= position < starts[i + 1].
SPMUL_HOST_DEVICE std::int64_t range_holding(const std::int64_t* starts, std::int64_t begin, std::int64_t end,
                                             std::int64_t position) {
  return first_failing(begin + 1, end, [&](std::int64_t i) { return starts[i] <= position; }) - 1;
}

SPMUL_HOST_DEVICE std::int64_t row_holding(const Csr& matrix, std::int64_t position) {
  return range_holding(matrix.offsets, 0, matrix.rows, position);
}

}  // namespace spmul::general::device
