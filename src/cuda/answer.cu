#include "cuda/answer.hpp"

#include <array>
#include <atomic>

namespace spmul::cuda {
namespace {

constexpr unsigned pool_size = 256;
__device__ std::int64_t pool[pool_size];

}  // namespace

Answer::Answer() {
  static std::array<std::mutex, pool_size> leases;
  static std::atomic<unsigned> next{0};
  const unsigned slot = next++ % pool_size;
  lease_ = std::unique_lock(leases[slot]);
  void* first = nullptr;
  check(cudaGetSymbolAddress(&first, pool), "loading the kernels");
  address_ = static_cast<std::int64_t*>(first) + slot;
}

std::int64_t Answer::read(Queue queue) const {
  std::int64_t value = 0;
  check(cudaMemcpyAsync(&value, address_, sizeof(value), cudaMemcpyDeviceToHost, stream_of(queue)), "reading a result");
  check(cudaStreamSynchronize(stream_of(queue)), "waiting for the stream");
  return value;
}

}  // namespace spmul::cuda
