// What Hopper's dense multiply of a packed matrix needs beyond the sparse one's instructions.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace spmul::ptx {

namespace detail {

/// The instruction's shape, types and accumulators.
template <Type Element, int N>
struct DenseHead {
  static constexpr Text make() {
    Text text;
    ((text += "m64n") += N) += Element == Type::bf16 ? "k16.f32.bf16.bf16 {" : "k16.f32.f16.f16 {";
    for (int i = 0; i < N / 2; ++i) (text += i == 0 ? "sum" : ",sum") += i;
    return text += "}";
  }
};

}  // namespace detail

/// The accumulators become A B, plus themselves if `accumulate`. A is 64 x 16, and its registers may not change until
/// the instruction retires. Lane 4i + j of a warp has columns 2j and 2j + 1 of rows i and i + 8, and then the same 8
/// columns on.
template <Type Element, int N>
__device__ __forceinline__ void dense_wgmma(const std::uint32_t (&a)[4], std::uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; wgmma.mma_async.sync.aligned.%6, {%0, %1, %2, %3}, %4, p, 1, 1, 0; }" ::
          "r"(a[0]),
      "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)),
      "C"(detail::Spelled<detail::DenseHead<Element, N>>::text));
}

/// Copies a run of bytes by TMA. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void load_run(SharedAddress to, const void* from, std::uint32_t bytes, Barrier& done,
                                         CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address()), "l"(policy)
      : "memory");
}

/// __byte_perm, without the instruction that it spends on clearing the top bit of each nibble of the selector.
__device__ __forceinline__ std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// 0 unless the condition holds, with no branch.
__device__ __forceinline__ std::uint32_t load_shared_if(std::uint32_t condition, SharedAddress from) {
  std::uint32_t word = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.b32 %0, [%1]; }"
               : "+r"(word)
               : "r"(from), "r"(condition)
               : "memory");
  return word;
}

/// Counts towards sync_threads, and does not wait.
template <int Threads>
__device__ __forceinline__ void arrive_threads(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

/// A barrier for the cluster's threads that have not ended, after which each sees what the others wrote before it.
__device__ __forceinline__ void publish_in_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// The address comes from in_block.
__device__ __forceinline__ float4 fetch_vector(SharedAddress address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

}  // namespace spmul::ptx
