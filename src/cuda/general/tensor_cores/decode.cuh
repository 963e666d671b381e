// From a tile in shared memory to wgmma's registers. With few tokens this bounds the kernel, unless memory does.
#pragma once

#include "cuda/general/tensor_cores/bitmap.hpp"
#include "cuda/ptx/dense.cuh"
#include "cuda/ptx/math.cuh"

namespace spmul::general::device::bitmap {

/// A lane's share of its warp's 16 rows of a tile, for each instruction's 16 columns.
struct Fragments {
  static constexpr int count = steps / 2;
  std::uint32_t registers[count][4];
};

/// The work is spread over three units: dot products of bytes run beside the integer unit, and so does counting bits.
class ElementDecoder {
 public:
  __device__ __forceinline__ ElementDecoder(int warp, int lane)
      : team_(warp * teams + lane / team_lanes),
        start_(offsetof(ElementHeader, starts) + warp * sizeof(std::uint16_t)),
        place_(lane % team_lanes),
        earlier_lanes_(((1U << place_) - 1) * each_byte) {}

  [[nodiscard]] __device__ __forceinline__ Fragments decode(ptx::SharedAddress tile) const {
    const ptx::SharedAddress own_bits = tile + team_ * sizeof(ElementHeader::bits[0][0]);
    const uint4 low = ptx::load_shared_vector(own_bits), high = ptx::load_shared_vector(own_bits + sizeof(uint4));
    const uint2 advances = ptx::load_shared_pair(tile + offsetof(ElementHeader, advances) + team_ * steps);
    const std::uint32_t bits[steps] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    ptx::SharedAddress team_values = tile + ptx::load_shared_half(tile + start_);

    Fragments fragments;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      team_values = __dp4a(step < 4 ? advances.x : advances.y, unsigned{value_bytes} << step % 4 * 8, team_values);
      const std::uint32_t stored = bits[step] >> place_ & each_byte;  // 1 or 0 for each of the lane's elements.
      const ptx::SharedAddress upper = team_values + __popc(bits[step] & earlier_lanes_) * value_bytes;
      const ptx::SharedAddress lower = __dp4a(stored, 0x0101U * value_bytes, upper);
      std::uint32_t* to = fragments.registers[step / 2] + step % 2 * 2;
      to[0] = place_pair(upper, __dp2a_lo(selector_terms, stored, selector_of_zeros));
      to[1] = place_pair(lower, __dp2a_hi(selector_terms, stored, selector_of_zeros));
    }
    return fragments;
  }

 private:
  static constexpr std::uint32_t each_byte = 0x01010101;

  /// The next two values are bytes 1:0 and 5:4 of prmt's sources, and bytes 3:2 and 7:6 are zero. So a pair with
  /// neither element stored wants the selector 0x3232, with the first 0x7610, with the second 0x1032, and with both
  /// 0x5410. Modulo 2^16, that is a constant plus a term for each stored element.
  static constexpr std::uint32_t selector_of_zeros = 0x3232;
  static constexpr std::uint32_t selector_terms = (0x1032 - selector_of_zeros) << 16 | (0x7610 - selector_of_zeros);

  __device__ __forceinline__ static std::uint32_t place_pair(ptx::SharedAddress values, std::uint32_t selector) {
    return ptx::pick_bytes(ptx::load_shared_half(values), ptx::load_shared_half(values + value_bytes), selector);
  }

  std::uint32_t team_, start_, place_, earlier_lanes_;
};

class PairDecoder {
 public:
  __device__ __forceinline__ PairDecoder(int warp, int lane) : own_((32 * warp + lane) * sizeof(LanePairs)) {}

  [[nodiscard]] __device__ __forceinline__ Fragments decode(ptx::SharedAddress tile) const {
    const std::uint32_t own = ptx::load_shared(tile + own_);
    ptx::SharedAddress next = tile + (own >> 16);
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i) {
      std::uint32_t bit = own & 1U << i;
      ptx::materialize(bit);  // One instruction then gives the load's predicate, and one more the next address.
      fragments.registers[i / 4][i % 4] = ptx::load_shared_if(bit, next);
      next += i < 2 ? bit << (2 - i) : bit >> (i - 2);
    }
    return fragments;
  }

 private:
  std::uint32_t own_;
};

}  // namespace spmul::general::device::bitmap
