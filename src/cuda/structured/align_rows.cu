// A thread gathers 16 bytes of a row and stores them at once. Neighbouring threads follow the axis along which x's
// elements lie closer, so that their loads share lines of cache.
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/align_rows.hpp"
#include "cuda/structured/launch.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads = 256;

/// A block takes patches of `patch_units` units of 16 bytes in each of some rows.
template <class Bits>
__global__ void __launch_bounds__(threads) align_rows_kernel(const View x, const View aligned, const int patch_units) {
  constexpr int unit = 16 / sizeof(Bits), per_word = 4 / sizeof(Bits);
  const int patch_rows = threads / patch_units;
  const std::int64_t across = ceil_div(x.cols, patch_units * unit), down = ceil_div(x.rows, patch_rows);
  ptx::let_next_kernel_start();  // The product that follows can fetch its weights meanwhile.
  ptx::wait_for_previous_kernel();
  for (std::int64_t patch = blockIdx.x; patch < aligned.batches * down * across; patch += gridDim.x) {
    const std::int64_t band = patch / across, batch = band / down;
    const std::int64_t row = band % down * patch_rows + threadIdx.x / patch_units;
    const std::int64_t col = (patch % across * patch_units + threadIdx.x % patch_units) * unit;
    if (row >= x.rows || col >= x.cols) continue;
    const Bits* from = &x.at<Bits>(batch, row, col);
    std::uint32_t words[4]{};
#pragma unroll
    for (int i = 0; i < unit; ++i) {
      if (col + i < x.cols)
        words[i / per_word] |= std::uint32_t{from[i * x.col_stride]} << (i % per_word * 8 * sizeof(Bits));
    }
    *reinterpret_cast<uint4*>(&aligned.at<Bits>(batch, row, col)) = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace

void launch_align_rows(Queue queue, const View& x, const View& aligned) {
  const Hardware& hardware = hardware_of(queue.device.index);
  // Two units are a whole sector of the copy.
  const int patch_units = x.row_stride != 0 && std::abs(x.row_stride) < std::abs(x.col_stride) ? 2 : 32;
  const std::int64_t patches =
      aligned.batches * ceil_div(x.rows, threads / patch_units) * ceil_div(x.cols * size_of(x.type), 16 * patch_units);
  const Grid grid{static_cast<int>(std::min<std::int64_t>(patches, 1 << 20)), threads, 0};
  visit_weight_type(x.type, [&]<class T>() {
    launch_overlapped<align_rows_kernel<BitsOf<T>>>(queue, hardware, grid, x, aligned, patch_units);
  });
}

}  // namespace spmul::cuda
