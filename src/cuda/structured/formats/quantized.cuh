// A thread's share of a quantized weight's superblock, and its unpacking into the operands of four sparse instructions.
#pragma once

#include "core/structured/formats/quantized.hpp"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"

namespace spmul::cuda {

/// A step is one sparse instruction along k, which takes 32 columns of 16-bit elements.
inline constexpr int superblock_steps = Superblock::cols / 32;

template <Type Element, int Bits>
class LevelFragments {
  using Pair = std::conditional_t<Element == Type::bf16, __nv_bfloat162, __half2>;

 public:
  /// `thread` counts as in a warpgroup: 32 for each 16 rows of the superblock.
  __device__ __forceinline__ LevelFragments(ptx::SharedAddress superblock, int scales, unsigned thread) {
    constexpr Superblock layout{Bits, 1};
#pragma unroll
    for (int i = 0; i < Bits / 4; ++i)
      levels_[i] = ptx::load_shared_vector(superblock + 16 * (i * layout.threads + thread));
    words_ = ptx::load_shared_pair(superblock + 4 * layout.metadata_start() + 8 * thread);
#pragma unroll
    for (int step = 0; step < superblock_steps; ++step) {
      scales_[step] = ptx::load_shared(
          superblock + 4 * (layout.scales_start() + step * scales / superblock_steps * (layout.rows / 2) + thread / 4));
    }
  }

  /// A step's metadata, for the sparsity selector step % 2.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t word(int step) const {
    return legal_word(step < 2 ? words_.x : words_.y);
  }

  __device__ __forceinline__ void unpack(int step, std::uint32_t (&operand)[4]) const {
    const auto scales = bit_cast<Pair>(scales_[step]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bit = (4 * step + i) * Bits, index = bit / 16;
      const Pair levels = to_floats((&levels_[index / 4].x)[index % 4] >> bit % 16);
      const auto scale = i % 2 == 0 ? scales.x : scales.y;
      operand[i] = bit_cast<std::uint32_t>(__hmul2_rn(levels, Pair(scale, scale)));
    }
  }

 private:
  /// Converting would run at a quarter of the rate. So a level goes into the low bits of a number whose last place is
  /// 1, with its sign flipped, and the offset is taken away again.
  __device__ __forceinline__ static Pair to_floats(std::uint32_t two_levels) {
    // 0x4300 is 128 in bf16, and 0x6400 is 1024 in fp16.
    constexpr std::uint32_t both = 0x10001, unit = both * (Element == Type::bf16 ? 0x4300 : 0x6400);
    constexpr std::uint32_t sign = both << (Bits - 1), mask = both * ((1 << Bits) - 1);
    if constexpr (Element == Type::bf16 && Bits == 8) {
      // bf16 has room for 7 bits. In the exponent, the sign turns an offset of 128 into 256.
      return __hsub2_rn(bit_cast<Pair>(ptx::mask_and_flip(two_levels, mask ^ sign, unit)),
                        bit_cast<Pair>(ptx::mask_and_flip(two_levels, sign, unit)));
    } else {
      return __hsub2_rn(bit_cast<Pair>(ptx::mask_and_flip(two_levels, mask, unit | sign)),
                        bit_cast<Pair>(std::uint32_t{unit | sign}));
    }
  }

  uint4 levels_[Bits / 4];
  uint2 words_;
  std::uint32_t scales_[superblock_steps];
};

/// Calls `function.template operator()<Element, Bits>()` for a quantized weight.
template <class Function>
__device__ __forceinline__ void visit_levels(const PackedView& weight, Function function) {
  if (weight.type == Type::bf16) {
    weight.bits == 4 ? function.template operator()<Type::bf16, 4>() : function.template operator()<Type::bf16, 8>();
  } else {
    weight.bits == 4 ? function.template operator()<Type::fp16, 4>() : function.template operator()<Type::fp16, 8>();
  }
}

}  // namespace spmul::cuda
