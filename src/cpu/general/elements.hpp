// The steps around a sparse x dense kernel that depend on the element type. Kernels see only the six types of sums.
#pragma once

#include "core/general/csr.hpp"
#include "core/general/semiring.hpp"
#include "cpu/general/ranges.hpp"

namespace spmul::cpu {

/// Part of a matrix. As sums in scratch memory, its rows are contiguous and `stride` elements apart.
struct Block {
  Range rows, cols;
  std::int64_t stride;
};

struct ElementSteps {
  /// Copies a block of `from` to sums, and fills the rest of each stride with zeros.
  void (*widen)(const View& from, const Block& block, void* sums);
  /// Scales a block of sums, and stores it.
  void (*finish)(const void* sums, const Block& block, const general::Scaling& scaling);
  void (*add)(void* sums, const void* more, std::int64_t count, const general::Algebra& algebra);
  /// Some rows of a whole product, by plain loops over `b` as it lies.
  void (*multiply_in_place)(const general::Csr& a, const View& b, Range rows, const general::Scaling& scaling,
                            const general::Algebra& algebra);
};

ElementSteps element_steps(Type type, const general::Algebra& algebra);

}  // namespace spmul::cpu
