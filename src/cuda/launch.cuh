#pragma once

#include "cuda/runtime.hpp"

namespace spmul::cuda {

/// A plain launch, in the queue's order. An empty grid is no work.
template <class... Parameters>
void launch_kernel(Queue queue, void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                   std::type_identity_t<Parameters>... arguments) {
  if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0) return;
  const cudaLaunchConfig_t config{.gridDim = blocks, .blockDim = threads, .stream = stream_of(queue)};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace spmul::cuda
