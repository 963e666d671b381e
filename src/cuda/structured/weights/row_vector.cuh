// How the kernels that rearrange a dense weight walk over it: each thread takes a short vector of one row.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/structured/weights/operations.hpp"

namespace spmul::cuda {

/// A launch with a thread for each (batch, row, col). The kernel decides how much of a row a col stands for.
struct RowGrid {
  /// A block takes 32 rows, which is what it needs to fill whole sectors of metadata.
  static constexpr int block_rows = 32, block_cols = 8;

  /// Working out a column's place takes longer than moving its data, so a thread takes several rows.
  static constexpr int rows_a_thread = 4;

  std::int64_t batches, rows, cols;
  bool upwards = false;  ///< Lets a second pass start on the rows that the first left in L2.

  /// Calls visit(batch, row, col) for each of this thread's places.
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

  /// The kernel's first argument is the grid.
  template <class... Parameters, class... Arguments>
  void launch(Queue queue, void (*kernel)(RowGrid, Parameters...), const Arguments&... arguments) const {
    constexpr std::int64_t most = 65535;  // CUDA's limit on a grid's second and third axes.
    const dim3 blocks(ceil_div(cols, block_cols), std::min(ceil_div(rows, block_rows * rows_a_thread), most),
                      std::min(batches, most));
    launch_kernel(queue, kernel, blocks, dim3(block_cols, block_rows), *this, arguments...);
  }
};

/// `Bytes` of a dense row, in groups of `Size`. 32 bytes compress to a 16-byte vector and to whole bytes of metadata.
template <class T, int Size, int Bytes = 32>
struct alignas(std::min(Bytes, 16)) RowVector {
  static constexpr int cols = Bytes / sizeof(T), groups = cols / Size;

  T values[groups][Size];

  static RowGrid grid_of(const View& weight) { return {weight.batches, weight.rows, ceil_div(weight.cols, cols)}; }

  /// What lies outside the matrix reads as zero.
  __device__ __forceinline__ static RowVector load(const View& weight, std::int64_t batch, std::int64_t row,
                                                   std::int64_t index) {
    RowVector vector{};
    const std::int64_t col = index * cols;
    if (row >= weight.rows || col >= weight.cols) return vector;
    const T* from = &weight.at<T>(batch, row, col);
    if (is_vector(weight, from, col)) return *reinterpret_cast<const RowVector*>(from);
    const int count = static_cast<int>(weight.cols - col);
#pragma unroll
    for (int i = 0; i < cols; ++i, from += weight.col_stride) {
      if (i < count) vector.values[i / Size][i % Size] = *from;
    }
    return vector;
  }

  __device__ __forceinline__ void store(const View& weight, std::int64_t batch, std::int64_t row,
                                        std::int64_t index) const {
    const std::int64_t col = index * cols;
    T* to = &weight.at<T>(batch, row, col);
    if (is_vector(weight, to, col)) {
      *reinterpret_cast<RowVector*>(to) = *this;
      return;
    }
    const int count = static_cast<int>(weight.cols - col);
#pragma unroll
    for (int i = 0; i < cols; ++i, to += weight.col_stride) {
      if (i < count) *to = values[i / Size][i % Size];
    }
  }

 private:
  __device__ __forceinline__ static bool is_vector(const View& weight, const T* first, std::int64_t col) {
    return weight.col_stride == 1 && col + cols <= weight.cols && is_aligned(first, alignof(RowVector));
  }
};

template <class T, int Size>
__device__ __forceinline__ void report_bad_group(const RowVector<T, Size>& vector, const View& weight,
                                                 std::int64_t batch, std::int64_t row, std::int64_t index,
                                                 PatternStatus status) {
  int first = -1;
#pragma unroll
  for (int group = vector.groups - 1; group >= 0; --group) {
    if (has_too_many<Size>(nonzero_mask(vector.values[group]))) first = group;
  }
  if (first < 0) return;
  // In a dense weight every thread gets here, and reading first spares most of them the atomic. As an unsigned number,
  // no_bad_group is the largest.
  auto* lowest = reinterpret_cast<unsigned long long*>(status.first_group);
  const unsigned long long position = (batch * weight.rows + row) * weight.cols + index * vector.cols + first * Size;
  if (lowest == nullptr) {
    if (status.is_bad != nullptr && __ldcg(status.is_bad) == 0) *status.is_bad = 1;
  } else if (position < __ldcg(lowest)) {
    const bool is_first = atomicMin(lowest, position) == static_cast<unsigned long long>(no_bad_group);
    if (is_first && status.is_bad != nullptr) *status.is_bad = 1;
  }
}

}  // namespace spmul::cuda
