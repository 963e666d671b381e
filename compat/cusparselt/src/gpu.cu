#include <cuda_runtime.h>

#include <atomic>
#include <new>
#include <stdexcept>
#include <string>

#include "gpu.hpp"

namespace spmul::dropin::gpu {
namespace {

constexpr int warp_size = 32, copy_threads = 256;
static_assert(marked_rows * marked_groups == warp_size);

void check(cudaError_t error, const char* doing) {
  if (error == cudaErrorMemoryAllocation) throw std::bad_alloc();
  if (error != cudaSuccess) throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(error));
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), std::int64_t blocks, int threads, bool overlaps, spmul_stream stream,
            Arguments... arguments) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(blocks)),
                                  .blockDim = dim3(threads),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = &overlap,
                                  .numAttrs = overlaps ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel of the drop-in");
}

/// A whole warp calls this, and each lane looks at one group. It stops at the first weight with no mark, since NVIDIA's
/// buffers may be shorter than ours.
__device__ bool warp_finds_marks(const Compressed& weights) {
  const int lane = static_cast<int>(threadIdx.x) % warp_size;
  for (std::int64_t batch = 0; batch < weights.batches; ++batch) {
    if (__all_sync(~0U, weights.batch(batch).has_part_of_mark(lane)) == 0) return false;
  }
  return true;
}

/// A block for each weight, and a thread for each marked row.
__global__ void mark_kernel(Compressed weights) { weights.batch(blockIdx.x).mark_row(static_cast<int>(threadIdx.x)); }

/// A thread for each byte of metadata, which is whole blocks of threads.
__global__ void copy_kernel(Compressed from, Compressed to, Writer writer) {
  const bool is_nvidias = writer == Writer::nvidia && !warp_finds_marks(from);
  to.copy_groups(from, is_nvidias, std::int64_t{blockIdx.x} * copy_threads + threadIdx.x);
}

/// One warp, which fits beside the multiply's blocks. It starts during the multiply and lets the next kernel do the
/// same, so all that the stream waits for is one read of the mark.
__global__ void guard_kernel(Compressed weights, spmul_dense result, int element_bytes, std::uint8_t fill,
                             volatile int* has_refused) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (warp_finds_marks(weights)) return;

  *has_refused = 1;
  const bool is_row_major = result.col_stride == 1;
  const std::int64_t lines = is_row_major ? result.rows : result.cols;
  const std::int64_t line_stride = is_row_major ? result.row_stride : result.col_stride;
  const std::int64_t line_bytes = (is_row_major ? result.cols : result.rows) * element_bytes;
  for (std::int64_t line = 0; line < result.batches * lines; ++line) {
    const std::int64_t first = line / lines * result.batch_stride + line % lines * line_stride;
    auto* bytes = static_cast<std::uint8_t*>(result.data) + first * element_bytes;
    for (std::int64_t i = threadIdx.x; i < line_bytes; i += warp_size) bytes[i] = fill;
  }
}

/// The flag that guards set. It has a page to itself because the driver pins whole pages, and it is not the driver's
/// memory because it is read at exit, when the driver may have shut down.
struct alignas(4096) Flag {
  std::atomic<int> has_refused;
} flag;

int* flag_on_gpu() {
  static int* const address = [] {
    // Pinning is no work for a stream, but a graph capture on any thread forbids it unless this thread relaxes that.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    void* found = nullptr;
    cudaError_t error = cudaHostRegister(&flag, sizeof(flag), cudaHostRegisterPortable | cudaHostRegisterMapped);
    if (error == cudaSuccess) error = cudaHostGetDevicePointer(&found, &flag, 0);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(error, "pinning the drop-in's flag");
    return static_cast<int*>(found);
  }();
  return address;
}

}  // namespace

void mark(const Compressed& weights, spmul_stream stream) {
  launch(mark_kernel, weights.batches, marked_rows, false, stream, weights);
}

bool padding_exists(const Compressed& weights) {
  constexpr std::int64_t page_bytes = 2 << 20;
  const std::int64_t padding = weights.batches * (weights.metadata_bytes() - weights.rows * weights.groups / 2);
  const std::uint8_t* last = weights.batch(weights.batches).data - 1;
  for (std::int64_t before = 0; before < padding; before += page_bytes) {
    cudaPointerAttributes memory{};
    check(cudaPointerGetAttributes(&memory, last - before), "looking up a weight's memory");
    if (memory.type == cudaMemoryTypeUnregistered) return false;
  }
  return true;
}

Compressed copy(const Compressed& weights, Writer writer, spmul_stream stream) {
  Compressed copied = weights;
  auto* const queue = static_cast<cudaStream_t>(stream);
  check(cudaMallocAsync(&copied.data, weights.batches * weights.batch_bytes(), queue), "allocating a weight's copy");
  try {
    const std::int64_t blocks = weights.batches * weights.metadata_bytes() / copy_threads;
    launch(copy_kernel, blocks, copy_threads, false, stream, weights, copied, writer);
  } catch (...) {
    release(copied, stream);
    throw;
  }
  return copied;
}

void release(const Compressed& copied, spmul_stream stream) noexcept {
  cudaFreeAsync(copied.data, static_cast<cudaStream_t>(stream));
}

void guard(const Compressed& weights, const spmul_dense& result, int element_bytes, std::uint8_t fill,
           int compute_capability, spmul_stream stream) {
  volatile int* const has_refused = flag_on_gpu();
  launch(guard_kernel, 1, warp_size, compute_capability >= 90, stream, weights, result, element_bytes, fill,
         has_refused);
}

bool has_refused() noexcept { return flag.has_refused.load() != 0 && flag.has_refused.exchange(0) != 0; }

}  // namespace spmul::dropin::gpu
