#include "cuda/general/memory.hpp"

#include <map>
#include <mutex>

#include "core/error.hpp"
#include "cuda/runtime.hpp"

namespace spmul::general::device {
namespace {

/// A matrix may be destroyed at any time, as by a garbage collector, and that must not break a capture in progress.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Also true of the legacy stream while a stream that it would wait for is being captured.
bool is_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
  cudaGetLastError();
  return true;
}

cudaMemPool_t make_pool(int index) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, index};
  cudaMemPool_t pool = nullptr;
  cuda::check(cudaMemPoolCreate(&pool, &properties), "making a memory pool");
  // By default a pool unmaps its free memory at every wait, and mapping it again takes longer than most products.
  std::uint64_t kept_bytes = cuda::card(index).memory_bytes / 16;
  cuda::check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "making a memory pool");
  return pool;
}

cudaMemPool_t pool_of(int index) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[index];
  if (pool == nullptr) pool = make_pool(index);
  return pool;
}

void* allocate(std::size_t bytes, int index, Stream stream, void* /*user_data*/) {
  if (bytes > static_cast<std::size_t>(cuda::card(index).memory_bytes)) return nullptr;
  const cuda::DeviceScope scope({gpu(index)});
  const RelaxedCapture relaxed;
  void* data = nullptr;
  const cudaError_t result = cudaMallocFromPoolAsync(&data, bytes, pool_of(index), static_cast<cudaStream_t>(stream));
  if (result == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  cuda::check(result, "allocating memory");
  return data;
}

void deallocate(void* data, std::size_t /*bytes*/, int index, Stream stream, void* /*user_data*/) {
  try {
    const cuda::DeviceScope scope({gpu(index)});
    const RelaxedCapture relaxed;
    // Nothing can be queued on the legacy stream during such a capture, so the block is one that a matrix kept.
    const bool must_avoid_legacy = stream == nullptr && is_captured(nullptr);
    cuda::check(cudaFreeAsync(data, must_avoid_legacy ? cudaStreamPerThread : static_cast<cudaStream_t>(stream)),
                "freeing memory");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the context is lost, or the process is ending.
  }
}

/// An event after the latest use on each stream.
class StreamEvents final : public PendingWork {
 public:
  ~StreamEvents() override {
    if (events_.empty()) return;
    const RelaxedCapture relaxed;
    for (const auto& [id, event] : events_) {
      if (cudaEventSynchronize(event) != cudaSuccess || cudaEventDestroy(event) != cudaSuccess) cudaGetLastError();
    }
  }

  void add(Queue queue) noexcept override {
    try {
      const cuda::DeviceScope scope(queue);
      if (!is_captured(cuda::stream_of(queue))) record(cuda::stream_of(queue));
    } catch (const std::exception&) {
      cudaStreamSynchronize(cuda::stream_of(queue));
    }
  }

 private:
  void record(cudaStream_t stream) {
    const RelaxedCapture relaxed;
    // Unlike a handle, an id is never used again, and tells one thread's default stream from another's.
    unsigned long long id = 0;
    cuda::check(cudaStreamGetId(stream, &id), "identifying a stream");
    const std::scoped_lock lock(mutex_);
    if (!events_.contains(id)) {
      forget_finished();
      cudaEvent_t event = nullptr;
      cuda::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
      events_[id] = event;
    }
    cuda::check(cudaEventRecord(events_[id], stream), "recording an event");
  }

  void forget_finished() {
    constexpr std::size_t worth_keeping = 16;
    if (events_.size() < worth_keeping) return;
    std::erase_if(events_, [](const auto& use) {
      return cudaEventQuery(use.second) == cudaSuccess && cudaEventDestroy(use.second) == cudaSuccess;
    });
  }

  std::mutex mutex_;
  std::map<unsigned long long, cudaEvent_t> events_;
};

}  // namespace

Allocator pool_allocator() { return {allocate, deallocate, nullptr}; }

std::unique_ptr<PendingWork> track_work() { return std::make_unique<StreamEvents>(); }

void wait(Queue queue) { cuda::check(cudaStreamSynchronize(cuda::stream_of(queue)), "waiting for the stream"); }

void fill_bytes(const Context& context, void* data, int byte, std::size_t bytes) {
  cuda::check(cudaMemsetAsync(data, byte, bytes, cuda::stream_of(context.queue)), "filling memory");
}

void copy_bytes(const Context& context, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda::stream_of(context.queue)), "copying memory");
}

}  // namespace spmul::general::device
