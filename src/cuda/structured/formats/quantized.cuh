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

  /// The same for the 16 rows from any `first_row` of a column of superblocks, which lie `pitch` bytes apart. A word
  /// holds a row and the row 8 below, so unless `is_aligned` to 16 rows, some lanes take their rows from two.
  __device__ __forceinline__ static LevelFragments from_rows(ptx::SharedAddress column, int pitch, int scales,
                                                             unsigned first_row, bool is_aligned) {
    const unsigned lane = threadIdx.x % 32, own_row = first_row + lane / 4;
    const auto holding = [&](unsigned row) {
      return LevelFragments(column + row / Superblock::rows * pitch, scales,
                            row / 16 % 4 * 32 + row % 8 * 4 + lane % 4);
    };
    LevelFragments own = holding(own_row);
    if (!is_aligned) own.shift_in(holding(own_row + 8), own_row / 8 % 2 != 0);
    return own;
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
  /// If `condition` holds, the second of these rows becomes the first, and the first of `next` the second.
  __device__ __forceinline__ void shift_in(const LevelFragments& next, bool condition) {
    constexpr std::uint32_t firsts = Bits == 4 ? 0x0F0F0F0F : 0x00FF00FF;
#pragma unroll
    for (int i = 0; i < Bits; ++i) {
      std::uint32_t& word = (&levels_[i / 4].x)[i % 4];
      word = condition ? (word >> Bits & firsts) | ((&next.levels_[i / 4].x)[i % 4] & firsts) << Bits : word;
    }
    const std::uint32_t halves = condition ? 0x5432 : 0x3210;
    words_ = {__byte_perm(words_.x, legal_word(next.words_.x), halves),
              __byte_perm(words_.y, legal_word(next.words_.y), halves)};
#pragma unroll
    for (int step = 0; step < superblock_steps; ++step)
      scales_[step] = __byte_perm(scales_[step], next.scales_[step], halves);
  }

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
