// The CUDA runtime, for host code inside the back end.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/backend.hpp"

struct CUctx_st;

namespace spmul::cuda {

/// Throws Status::memory or Status::device, and clears the error so that the next call can work.
void check(cudaError_t result, const char* action);

/// A function of the driver, asked of the runtime so that the library does not link to it.
void* driver_function(const char* name);

/// Makes a queue's GPU the current one for a scope. A context that the caller has made current on that GPU stays.
class DeviceScope {
 public:
  explicit DeviceScope(Queue queue);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUctx_st* previous_;
  bool has_switched_;
};

inline cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

/// Refuses an operation that must wait for a stream which is being captured, while the capture is still intact.
void require_not_capturing(Queue queue, const char* operation);

}  // namespace spmul::cuda
