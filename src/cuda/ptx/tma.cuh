// The tensor memory accelerator. cuda::ptx has no cache hints and no prefetches, so these are written out.
#pragma once

#include <cuda.h>

#include "cuda/ptx/sync.cuh"

namespace spmul::ptx {

/// A box's corner in a tensor of three dimensions, the contiguous one first.
struct Corner {
  int inner, outer, batch;
};

using CachePolicy = std::uint64_t;

__device__ __forceinline__ CachePolicy evict_first() {
  CachePolicy policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ CachePolicy evict_normally() {
  CachePolicy policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void load_box(SharedAddress to, const CUtensorMap& map, Corner at, Barrier& done,
                                         CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(done.address()), "l"(policy)
      : "memory");
}

/// Writes to the same address, and signals the same barrier, in each block of the mask.
__device__ __forceinline__ void multicast_box(SharedAddress to, const CUtensorMap& map, Corner at, Barrier& done,
                                              CachePolicy policy, std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(done.address()), "h"(blocks), "l"(policy)
      : "memory");
}

template <bool Multicast>
__device__ __forceinline__ void fetch_box(SharedAddress to, const CUtensorMap& map, Corner at, Barrier& done,
                                          CachePolicy policy, std::uint16_t blocks) {
  Multicast ? multicast_box(to, map, at, done, policy, blocks) : load_box(to, map, at, done, policy);
}

__device__ __forceinline__ void load_box(SharedAddress to, const CUtensorMap& map, int4 at, Barrier& done,
                                         CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address()), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.inner),
               "r"(at.outer), "r"(at.batch)
               : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.x), "r"(at.y),
               "r"(at.z), "r"(at.w)
               : "memory");
}

/// What lies outside the tensor is dropped.
__device__ __forceinline__ void store_box(const CUtensorMap& map, Corner at, SharedAddress from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.inner), "r"(at.outer), "r"(at.batch), "r"(from)
               : "memory");
}

/// Makes a group of the stores that this thread has started since the last.
__device__ __forceinline__ void commit_stores() { ::cuda::ptx::cp_async_bulk_commit_group(); }

/// Waits until at most `Pending` of this thread's groups are still reading shared memory.
template <int Pending>
__device__ __forceinline__ void wait_for_store_reads() {
  ::cuda::ptx::cp_async_bulk_wait_group_read(::cuda::ptx::n32_t<Pending>{});
}

}  // namespace spmul::ptx
