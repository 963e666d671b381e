// Barriers and warp roles. All but sync_threads and warp_index need Hopper or later.
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/cluster.cuh"

namespace spmul::ptx {

/// An mbarrier in shared memory.
class Barrier {
 public:
  __device__ __forceinline__ void init(std::uint32_t arrivals) { ::cuda::ptx::mbarrier_init(&state_, arrivals); }
  __device__ __forceinline__ void arrive() { ::cuda::ptx::mbarrier_arrive(&state_); }

  __device__ __forceinline__ void arrive_expecting(std::uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Without the cluster-wide release of cuda::ptx's form, a full fence that a consumer has no writes to justify.
  __device__ __forceinline__ void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, address())) : "memory");
  }

  /// Returns once the phase with this parity is over. On a new barrier, parity 1 is.
  __device__ __forceinline__ void wait(std::uint32_t parity) {
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  /// For bytes that other blocks send.
  __device__ __forceinline__ void wait_across_cluster(std::uint32_t parity) {
    while (
        !::cuda::ptx::mbarrier_try_wait_parity(::cuda::ptx::sem_acquire, ::cuda::ptx::scope_cluster, &state_, parity)) {
    }
  }

  [[nodiscard]] __device__ __forceinline__ SharedAddress address() const { return shared_address(this); }

 private:
  std::uint64_t state_;
};

/// Writes to another block, and counts the bytes at a barrier there. Both addresses come from in_block.
__device__ __forceinline__ void send_vector(SharedAddress to, uint4 v, SharedAddress barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier)
               : "memory");
}

/// Makes initialised barriers visible to TMA and to the cluster.
__device__ __forceinline__ void fence_barrier_init() {
  ::cuda::ptx::fence_mbarrier_init(::cuda::ptx::sem_release, ::cuda::ptx::scope_cluster);
}

/// Orders this thread's writes to shared memory before TMA's reads.
__device__ __forceinline__ void fence_for_tma() { ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_shared); }

/// A barrier for some of the block's warps. Id 0 is __syncthreads.
template <int Threads>
__device__ __forceinline__ void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

/// True in one lane, the same each time. Unlike a test of the lane, it lets the compiler use uniform registers.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// The shuffle tells the compiler that the result is the same in every lane.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x) / 32, 0); }

template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace spmul::ptx
