// Shared memory by its 32-bit address: matrix loads and stores, and cp.async.
#pragma once

#include <cstdint>

namespace spmul::ptx {

using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ std::uint32_t load_shared(SharedAddress address) {
  std::uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ __forceinline__ std::uint16_t load_shared_half(SharedAddress address) {
  std::uint16_t half;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(half) : "r"(address) : "memory");
  return half;
}

__device__ __forceinline__ uint2 load_shared_pair(SharedAddress address) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

__device__ __forceinline__ uint4 load_shared_vector(SharedAddress address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

template <int Bytes>
__device__ __forceinline__ std::uint32_t load_shared_element(SharedAddress address) {
  std::uint32_t bits;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bits) : "r"(address), "n"(8 * Bytes) : "memory");
  return bits;
}

/// Stores the low `Bytes`.
template <int Bytes>
__device__ __forceinline__ void store_shared_element(SharedAddress address, std::uint32_t bits) {
  asm volatile("st.shared.b%2 [%0], %1;" ::"r"(address), "r"(bits), "n"(8 * Bytes) : "memory");
}

__device__ __forceinline__ void store_shared(SharedAddress address, std::uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ __forceinline__ void store_shared_vector(SharedAddress address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// The compiler would put each of these behind a branch, and work out its whole address there.

__device__ __forceinline__ void store_if(bool condition, void* to, uint2 words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(int{condition})
               : "memory");
}

/// Stores the low `Bytes`.
template <int Bytes>
__device__ __forceinline__ void store_if(bool condition, void* to, std::uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b%3 [%0], %1; }" ::"l"(to), "r"(bits),
               "r"(int{condition}), "n"(8 * Bytes)
               : "memory");
}

/// 0 unless the condition holds.
template <int Bytes>
__device__ __forceinline__ std::uint32_t load_if(bool condition, const void* from) {
  std::uint32_t bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
               : "+r"(bits)
               : "l"(from), "r"(int{condition}), "n"(8 * Bytes)
               : "memory");
  return bits;
}

__device__ __forceinline__ uint2 load_pair_if(bool condition, const void* from) {
  uint2 words{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(words.x), "+r"(words.y)
               : "l"(from), "r"(int{condition})
               : "memory");
  return words;
}

/// Four 8x8 matrices of 16-bit elements. Lane 8m + i gives the address of row i of matrix m.
__device__ __forceinline__ void load_matrices(std::uint32_t (&to)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_transposed_matrices(std::uint32_t (&to)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void store_matrices(SharedAddress row, const std::uint32_t* from, bool transposed) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      " @p stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
      " @!p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(row),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(int{transposed})
      : "memory");
}

/// Copies 16 bytes. Fetching 256 at a time from memory lets short runs of a row stream at full speed.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Writes zeros, and reads nothing, unless the source exists.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` groups are in flight.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace spmul::ptx
