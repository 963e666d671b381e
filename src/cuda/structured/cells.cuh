// The traversal of the kernels that rearrange a weight: a thread for each cell of a batch of grids.
#pragma once

#include <algorithm>

#include "cuda/runtime.hpp"

namespace spmul::cuda {

struct Cells {
  /// A block takes 32 rows, which is what it needs to fill whole sectors of metadata.
  static constexpr int block_rows = 32, block_cols = 8;

  /// Working out a column's place takes longer than moving a cell, so a thread takes several rows.
  static constexpr int rows_a_thread = 4;

  std::int64_t batches, rows, cols;
  bool upwards = false;  ///< For a second pass, which so starts on the rows that the first left in L2.

  /// Calls visit(batch, row, col) for this thread's cells.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const unsigned col = blockIdx.x * block_cols + threadIdx.x;
    if (col >= cols) return;
#pragma unroll 1
    for (unsigned batch = blockIdx.z; batch < batches; batch += gridDim.z) {
#pragma unroll 1
      for (unsigned i = blockIdx.y * block_rows + threadIdx.y; i < rows; i += gridDim.y * block_rows) {
        visit(batch, upwards ? static_cast<unsigned>(rows) - 1 - i : i, col);
      }
    }
  }

  /// The kernel's first argument is the cells.
  template <class... Parameters, class... Arguments>
  void launch(Queue queue, void (*kernel)(Cells, Parameters...), const Arguments&... arguments) const {
    if (rows == 0 || cols == 0) return;
    constexpr std::int64_t most = 65535;  // Along a grid's second and third axes.
    const cudaLaunchConfig_t config{
        .gridDim = dim3(ceil_div(cols, block_cols), std::min(ceil_div(rows, block_rows * rows_a_thread), most),
                        std::min(batches, most)),
        .blockDim = dim3(block_cols, block_rows),
        .stream = stream_of(queue)};
    check(cudaLaunchKernelEx(&config, kernel, *this, arguments...), "launching a kernel on a weight");
  }
};

}  // namespace spmul::cuda
