// Launches, and the small device functions that the kernels share.
#pragma once

#include <algorithm>

#include "core/general/buffer.hpp"
#include "core/general/semiring.hpp"
#include "cuda/launch.cuh"

namespace spmul::general::device {

inline constexpr int warp_size = 32;
inline constexpr unsigned whole_warp = 0xffffffff;
inline constexpr std::int64_t most_blocks_in_y = 65535;

template <class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), dim3 blocks, int threads,
            std::type_identity_t<Parameters>... arguments) {
  cuda::launch_kernel(context.queue, kernel, blocks, threads, arguments...);
}

inline __device__ std::int64_t thread_in_grid() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class Body>
__global__ void for_each_index_kernel(std::int64_t count, Body body) {
  for (std::int64_t i = thread_in_grid(); i < count; i += std::int64_t{gridDim.x} * blockDim.x) body(i);
}

/// Calls body(i) on the GPU for each i below `count`. Neighbouring threads get neighbouring indices.
template <class Body>
void for_each_index(const Context& context, std::int64_t count, Body body) {
  constexpr int threads = 256;
  constexpr std::int64_t most_blocks = 1 << 20;
  launch(context, for_each_index_kernel<Body>, std::min(ceil_div(count, threads), most_blocks), threads, count, body);
}

/// For a positive value.
inline __device__ int floor_log2(int value) { return 31 - __clz(value); }
inline __device__ int ceil_log2(int value) { return 32 - __clz(value - 1); }

/// The value of the lane whose number differs in the bit `step`. The whole warp must call it.
template <class Sum>
__device__ Sum from_partner(Sum value, int step) {
  if constexpr (is_complex_value<Sum>)
    return {__shfl_xor_sync(whole_warp, value.real, step), __shfl_xor_sync(whole_warp, value.imag, step)};
  else
    return __shfl_xor_sync(whole_warp, value, step);
}

/// Adds up the values of lanes whose numbers differ only in the bits from `step` up to, but not including, `end`.
/// The whole warp must call it, and each lane gets its group's sum.
template <class Sum, class Ring = Arithmetic<Sum>>
__device__ Sum sum_across_lanes(Sum value, int step, int end, const Ring& ring = Ring()) {
  for (; step < end; step *= 2) value = ring.add(value, from_partner(value, step));
  return value;
}

/// What the hardware moves in one access of that size.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<
        Bytes == 8, uint2,
        std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 2, unsigned short, unsigned char>>>>;

/// For data that is read once and is aligned to its size. It leaves the caches to the dense operand.
template <class T>
__device__ T load_once(const T* from) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const Word<sizeof(T)>*>(from)));
}

/// One kernel can move values of every type with this. It stores a bool as 0 or 1.
inline __device__ void copy_element(Type type, void* to, std::int64_t to_index, const void* from,
                                    std::int64_t from_index) {
  const auto copy = [&]<class T>() { static_cast<T*>(to)[to_index] = static_cast<const T*>(from)[from_index]; };
  switch (size_of(type)) {
    case 1: {
      const std::uint8_t byte = static_cast<const std::uint8_t*>(from)[from_index];
      static_cast<std::uint8_t*>(to)[to_index] = type == Type::boolean ? byte != 0 : byte;
      break;
    }
    case 2: copy.template operator()<std::uint16_t>(); break;
    case 4: copy.template operator()<std::uint32_t>(); break;
    case 8: copy.template operator()<Complex<std::uint32_t>>(); break;
    default: copy.template operator()<Complex<std::uint64_t>>(); break;
  }
}

}  // namespace spmul::general::device
