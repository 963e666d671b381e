// A block takes a row and reads it twice: once for its largest magnitude, and again, from cache, to convert it.
#include <algorithm>

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/dispatch/hardware.hpp"
#include "cuda/structured/weights/operations.hpp"

namespace spmul::cuda {
namespace {

constexpr int warp_size = 32;
constexpr int max_threads = 1024;
constexpr int vector_bytes = 16;

template <class T, int Size>
struct alignas(Size * sizeof(T)) Vector {
  T values[Size];
};

template <class Wide>
constexpr int vector_size = vector_bytes / sizeof(Wide);

/// One 16-byte load. Given the memory itself, bit_cast would read it byte by byte.
template <class Loaded>
__device__ Loaded load(const Loaded* from) {
  const uint4 words = *reinterpret_cast<const uint4*>(from);
  return bit_cast<Loaded>(words);
}

__device__ std::uint32_t block_maximum(std::uint32_t value) {
  __shared__ std::uint32_t of_warp[max_threads / warp_size];
  const unsigned lane = threadIdx.x % warp_size;
  value = __reduce_max_sync(~0U, value);
  __syncthreads();  // Slower warps may still be reading the maxima of the row before.
  if (lane == 0) of_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / warp_size ? of_warp[lane] : 0);
}

/// Each row starts with `vectors` aligned vectors; the columns after them may have any stride.
template <class Wide, class Narrow>
__global__ void __launch_bounds__(max_threads)
    quantize_rows_kernel(const RowQuantization call, const int vectors, const bool has_few_rows) {
  constexpr int size = vector_size<Wide>;
  const View &x = call.x, &quantized = call.quantized;
  const std::int64_t first_single = std::int64_t{vectors} * size + threadIdx.x, row = blockIdx.x;
  // The product that follows can fetch its weights meanwhile. For a few rows its blocks are small, and would crowd the
  // multiprocessors that the kernel before this one leaves first.
  if (has_few_rows) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  for (std::int64_t batch = blockIdx.y; batch < x.batches; batch += gridDim.y) {
    const auto* from = reinterpret_cast<const Vector<Wide, size>*>(&x.at<Wide>(batch, row, 0));
    auto* to = reinterpret_cast<Vector<Narrow, size>*>(&quantized.at<Narrow>(batch, row, 0));

    std::uint32_t largest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
      const auto vector = load(from + i);
      for (const Wide value : vector.values) largest = max(largest, magnitude_key(value));
    }
    for (std::int64_t col = first_single; col < x.cols; col += blockDim.x) {
      largest = max(largest, magnitude_key(x.at<Wide>(batch, row, col)));
    }

    const float scale = row_scale<Wide, Narrow>(block_maximum(largest)), reciprocal = 1 / scale;
    if (threadIdx.x == 0) call.scales.at<float>(batch, row, 0) = scale;

#pragma unroll 2
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
      const auto vector = load(from + i);
      Vector<Narrow, size> converted;
      for (int j = 0; j < size; ++j) converted.values[j] = quantize_value<Narrow>(vector.values[j], reciprocal);
      to[i] = converted;
    }
    for (std::int64_t col = first_single; col < x.cols; col += blockDim.x) {
      quantized.at<Narrow>(batch, row, col) = quantize_value<Narrow>(x.at<Wide>(batch, row, col), reciprocal);
    }
  }
}

/// A few rows are bound by latency, so each load gets a thread. Many are bound by memory, where smaller blocks with
/// several loads a thread spend less time at their barriers.
int threads_for(bool has_few_rows, std::int64_t loads) {
  const std::int64_t threads = has_few_rows ? loads : ceil_div(loads, 4);
  return static_cast<int>(std::clamp<std::int64_t>(round_up(threads, warp_size), warp_size, max_threads));
}

}  // namespace

void launch_quantize_rows(Queue queue, const RowQuantization& call) {
  constexpr std::int64_t max_grid_height = 65535;
  const View& x = call.x;
  const Card& gpu_card = card(queue.device.index);
  // Between two products, a kernel that started only after the first had drained would keep the second waiting too.
  // Only code that was compiled for Hopper or later waits for the kernel before it.
  const bool can_overlap = gpu_card.compute_capability >= 90 && hardware_of(queue.device.index).has_clusters();
  cudaLaunchAttribute overlapped{};
  overlapped.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlapped.val.programmaticStreamSerializationAllowed = 1;
  visit_types(call, [&]<class Wide, class Narrow>() {
    constexpr int size = vector_size<Wide>;
    const bool is_vectorised = x.has_aligned_rows(vector_bytes) && call.quantized.has_aligned_rows(size);
    const int vectors = is_vectorised ? static_cast<int>(x.cols / size) : 0;
    const bool has_few_rows = x.batches * x.rows <= gpu_card.multiprocessors;
    const int threads = threads_for(has_few_rows, is_vectorised ? vectors : x.cols);
    const cudaLaunchConfig_t config{.gridDim = dim3(x.rows, std::min(x.batches, max_grid_height)),
                                    .blockDim = dim3(threads),
                                    .dynamicSmemBytes = 0,
                                    .stream = stream_of(queue),
                                    .attrs = &overlapped,
                                    .numAttrs = can_overlap ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, quantize_rows_kernel<Wide, Narrow>, call, vectors, has_few_rows),
          "launching the kernel that quantizes rows");
  });
}

}  // namespace spmul::cuda
