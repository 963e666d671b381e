// Clusters of blocks. Before Hopper, every block is a cluster of one.
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/memory.cuh"

namespace spmul::ptx {

#if __CUDA_ARCH__ >= 900

__device__ __forceinline__ int rank_in_cluster() { return static_cast<int>(::cuda::ptx::get_sreg_cluster_ctarank()); }
__device__ __forceinline__ int cluster_index() { return static_cast<int>(::cuda::ptx::get_sreg_clusterid_x()); }
__device__ __forceinline__ int cluster_count() { return static_cast<int>(::cuda::ptx::get_sreg_nclusterid_x()); }

/// The same address in another block of the cluster.
__device__ __forceinline__ SharedAddress in_block(int rank, SharedAddress address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ uint4 load_from_block(int rank, SharedAddress address) {
  uint4 v;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(in_block(rank, address))
               : "memory");
  return v;
}

/// Waits for every thread of the cluster, and orders no memory.
__device__ __forceinline__ void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// Also publishes writes to shared memory. The barrier's own release would wait for a fence across the whole GPU.
__device__ __forceinline__ void sync_cluster(int blocks) {
  if (blocks == 1) return __syncthreads();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  meet_cluster();
}

#else

__device__ __forceinline__ int rank_in_cluster() { return 0; }
__device__ __forceinline__ int cluster_index() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int cluster_count() { return static_cast<int>(gridDim.x); }
__device__ __forceinline__ SharedAddress in_block(int /*rank*/, SharedAddress address) { return address; }
__device__ __forceinline__ uint4 load_from_block(int /*rank*/, SharedAddress address) {
  return load_shared_vector(address);
}
__device__ __forceinline__ void meet_cluster() { __syncthreads(); }
__device__ __forceinline__ void sync_cluster(int /*blocks*/) { __syncthreads(); }

#endif

}  // namespace spmul::ptx
