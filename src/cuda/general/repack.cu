// Copies a dense matrix into rows of whole, aligned packs.
#include <cstdlib>

#include "cuda/general/slabs.hpp"
#include "cuda/general/tile.cuh"

namespace spmul::general::device {
namespace {

constexpr int square = 32, repack_threads = 256;

/// Copies a square at a time through shared memory, so that reads and writes are both coalesced. The columns that `to`
/// has beyond those of `from` become zero.
template <class T>
__global__ void __launch_bounds__(repack_threads) repack_kernel(View from, View to, bool read_down) {
  __shared__ T staged[square][square + 1];
  const auto down = static_cast<unsigned>(ceil_div(to.rows, square));
  const std::int64_t first_row = blockIdx.x % down * square, first_col = blockIdx.x / down * square;
  const int across = threadIdx.x % square;
#pragma unroll
  for (int k = 0; k < square * square / repack_threads; ++k) {
    const int line = (k * repack_threads + threadIdx.x) / square;
    const int r = read_down ? across : line, c = read_down ? line : across;
    const bool exists = first_row + r < from.rows && first_col + c < from.cols;
    staged[r][c] = exists ? from.at<T>(0, first_row + r, first_col + c) : T{};
  }
  __syncthreads();
  for (int r = threadIdx.x / square; r < square; r += repack_threads / square) {
    if (first_row + r < to.rows && first_col + across < to.cols) {
      to.at<T>(0, first_row + r, first_col + across) = staged[r][across];
    }
  }
}

}  // namespace

View repack(const Context& context, const View& from, void* memory) {
  const View to = row_major_view(memory, from.type, from.rows, round_up(from.cols, pack_elements(size_of(from.type))));
  const dim3 blocks(ceil_div(to.rows, square) * ceil_div(to.cols, square));
  const bool read_down = std::abs(from.row_stride) < std::abs(from.col_stride);
  visit_element_type(
      from.type, [&]<class T>() { launch(context, repack_kernel<T>, blocks, repack_threads, from, to, read_down); });
  return to;
}

}  // namespace spmul::general::device
