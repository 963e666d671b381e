// Clusters of blocks. Before Hopper, every block is a cluster of one, which needs no barrier.
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/memory.cuh"

namespace spmul::ptx {

#if __CUDA_ARCH__ >= 900

inline constexpr bool has_clusters = true;

__device__ __forceinline__ int rank_in_cluster() { return static_cast<int>(::cuda::ptx::get_sreg_cluster_ctarank()); }
__device__ __forceinline__ int cluster_index() { return static_cast<int>(::cuda::ptx::get_sreg_clusterid_x()); }
__device__ __forceinline__ int cluster_count() { return static_cast<int>(::cuda::ptx::get_sreg_nclusterid_x()); }

/// The same address in another block of the cluster.
__device__ __forceinline__ SharedAddress in_block(int rank, SharedAddress address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// A barrier for every thread of the cluster, in two halves. It orders no memory: a release would wait for a fence
/// across the whole GPU.
__device__ __forceinline__ void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

#else

inline constexpr bool has_clusters = false;

__device__ __forceinline__ int rank_in_cluster() { return 0; }
__device__ __forceinline__ int cluster_index() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int cluster_count() { return static_cast<int>(gridDim.x); }
__device__ __forceinline__ SharedAddress in_block(int /*rank*/, SharedAddress address) { return address; }
__device__ __forceinline__ void arrive_in_cluster() {}
__device__ __forceinline__ void wait_for_cluster() {}

#endif

__device__ __forceinline__ void sync_cluster() {
  arrive_in_cluster();
  wait_for_cluster();
}

}  // namespace spmul::ptx
