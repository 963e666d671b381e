// Programmatic dependent launch: a kernel starts while the one before it in the stream drains. No-ops before Hopper.
#pragma once

namespace spmul::ptx {

/// Until this returns, global memory may not be read or written. Prefetching into L2 is safe: L2 is coherent.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace spmul::ptx
