#include <array>
#include <atomic>

#include "cuda/structured/verdict.hpp"

namespace spmul::cuda {
namespace {

constexpr unsigned pool_size = 256;
__device__ std::int64_t positions[pool_size];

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

Verdict::Verdict(Queue queue) : stream_(stream_of(queue)) {
  static std::array<std::mutex, pool_size> leases;
  static std::atomic<unsigned> next{0};
  const unsigned slot = next++ % pool_size;
  lease_ = std::unique_lock(leases[slot]);
  void* first = nullptr;
  check(cudaGetSymbolAddress(&first, positions), "loading the kernels");
  status_ = {flags() + slot, static_cast<std::int64_t*>(first) + slot};
  *status_.is_bad = 0;
  check(cudaMemsetAsync(status_.first_group, 0xFF, sizeof(std::int64_t), stream_), "resetting a status");
}

std::int64_t Verdict::first_bad_group() const {
  check(cudaStreamSynchronize(stream_), "waiting for the stream");
  std::int64_t first = no_bad_group;
  if (*status_.is_bad == 0) return first;
  check(cudaMemcpyAsync(&first, status_.first_group, sizeof(first), cudaMemcpyDeviceToHost, stream_),
        "reading a status");
  check(cudaStreamSynchronize(stream_), "waiting for the stream");
  return first;
}

}  // namespace spmul::cuda
