// The inner loops of sparse x dense, for each instruction set and type of sum.
#pragma once

#include "core/general/semiring.hpp"

namespace spmul::cpu {

/// Some rows of A times a panel of B, all in one type of sum. Strides count elements.
struct PanelProduct {
  const std::int64_t* offsets;  ///< rows + 1 of them. `columns` and `values` start at the first.
  std::int64_t rows;
  const std::int32_t* columns;
  const void* values;
  const void* b;
  std::int64_t b_stride, width;
  void* sums;
  std::int64_t sum_stride;
  bool is_b_far;  ///< Whether the panel is too large for the core's own caches.
  general::Algebra algebra;
};

using PanelKernel = void (*)(const PanelProduct& product);

/// The widest panel whose row of sums stays in registers.
int widest_panel(Type sum);

/// A panel of several columns must fill one 16-byte vector. A single column must be contiguous.
int padded_width(Type sum, std::int64_t width);

/// For a padded width of at most widest_panel.
PanelKernel panel_kernel(Type sum, int width, const general::Algebra& algebra);

}  // namespace spmul::cpu
