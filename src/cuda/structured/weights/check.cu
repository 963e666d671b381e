// Checking a weight's pattern.
#include <atomic>
#include <mutex>

#include "cuda/structured/weights/row_vector.cuh"

namespace spmul::cuda {
namespace {

template <class T, int Size>
__global__ void check_vectors(const RowGrid grid, const View weight, const PatternStatus status) {
  grid.for_each([&](unsigned batch, unsigned row, unsigned index) {
    report_bad_group(RowVector<T, Size>::load(weight, batch, row, index), weight, batch, row, index, status);
  });
}

/// A check that is waited for takes its status from a pool, because allocating would take longer than the check.
/// Threads wait for one another only if more than this many check at once.
constexpr unsigned pool_size = 256;
__device__ std::int64_t first_groups[pool_size];

/// The flags are in pinned memory, so a good weight needs no transfer.
std::int32_t* flags() {
  static void* const pinned = [] {
    void* data = nullptr;
    check(cudaHostAlloc(&data, pool_size * sizeof(std::int32_t), cudaHostAllocPortable | cudaHostAllocMapped),
          "allocating pinned memory");
    return data;
  }();
  void* mapped = nullptr;  // Asking each time makes a reset GPU an error, and not a wild pointer.
  check(cudaHostGetDevicePointer(&mapped, pinned, 0), "mapping pinned memory");
  return static_cast<std::int32_t*>(mapped);
}

}  // namespace

void reset_status(Queue queue, PatternStatus status) {
  const auto fill = [&](auto* field, int byte) {
    if (field != nullptr) check(cudaMemsetAsync(field, byte, sizeof(*field), stream_of(queue)), "resetting a status");
  };
  static_assert(no_bad_group == -1);
  fill(status.is_bad, 0);
  fill(status.first_group, 0xFF);
}

void launch_check(Queue queue, const View& weight, Pattern pattern, PatternStatus status) {
  visit_group(weight.type, pattern, [&]<class T, int Size>() {
    RowVector<T, Size>::grid_of(weight).launch(queue, check_vectors<T, Size>, weight, status);
  });
}

std::int64_t check_and_wait(Queue queue, const View& weight, Pattern pattern, const PackedView* packed) {
  static std::array<std::mutex, pool_size> in_use;
  static std::atomic<unsigned> next{0};
  const unsigned index = next++ % pool_size;
  const std::scoped_lock lock(in_use[index]);
  void* pool = nullptr;
  check(cudaGetSymbolAddress(&pool, first_groups), "loading the kernels");
  const PatternStatus status{flags() + index, static_cast<std::int64_t*>(pool) + index};
  *status.is_bad = 0;
  reset_status(queue, {nullptr, status.first_group});

  launch_check(queue, weight, pattern, status);
  if (packed != nullptr) {
    visit_format(*packed, [&](const auto& format) { launch_compress(queue, weight, format, {}, status.first_group); });
  }
  check(cudaStreamSynchronize(stream_of(queue)), "waiting for the stream");
  std::int64_t first = no_bad_group;
  if (*status.is_bad == 0) return first;
  check(cudaMemcpyAsync(&first, status.first_group, sizeof(first), cudaMemcpyDeviceToHost, stream_of(queue)),
        "reading a status");
  check(cudaStreamSynchronize(stream_of(queue)), "waiting for the stream");
  return first;
}

}  // namespace spmul::cuda
