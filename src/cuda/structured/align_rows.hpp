// Copies an x that the fast kernels cannot fetch into a workspace, as aligned rows.
#pragma once

#include "core/structured/product.hpp"

namespace spmul::cuda {

/// The form that x has in a workspace at `data`. Its rows are whole lines of cache, and a repeated batch is held once.
inline View aligned_form(const View& x, void* data) {
  const std::int64_t pitch = round_up(x.cols, 128 / size_of(x.type)), batches = x.batch_stride != 0 ? x.batches : 1;
  return {data, x.type, batches, x.rows, x.cols, batches > 1 ? x.rows * pitch : 0, pitch, 1};
}

inline std::int64_t aligned_bytes(const View& x) {
  const View form = aligned_form(x, nullptr);
  return form.batches * form.rows * form.row_stride * size_of(form.type);
}

/// The queue's GPU must be the current one.
void launch_align_rows(Queue queue, const View& x, const View& aligned);

}  // namespace spmul::cuda
