// How the mma.sp kernel multiplies fp32 at fp32's accuracy.
//
// A number is exactly the sum of three bf16 parts, each 2^-8 of the last. Of the nine products of two numbers' parts,
// three are below fp32's last place, so six sparse instructions take the place of one. That is still some twice the
// rate of the CUDA cores. Tensor cores truncate their sums, and that bias would grow with k, so each slice sums from
// zero.
//
// An infinity, a NaN or a number below 2^-110 has no such parts, and the parts' products may overflow with either sign.
// All these make a sum that is not finite, which is then worked out again by its definition.
#pragma once

#include "cuda/structured/sm80/two_four.cuh"

namespace spmul::cuda {

/// An operand of the instruction, in parts.
struct Parts {
  static constexpr int high = 0, middle = 1, low = 2;

  std::uint32_t of[3][4];

  /// Sets register `i` of each part from the bits of two fp32 numbers.
  __device__ __forceinline__ void split(int i, uint2 bits) {
    float first = __uint_as_float(bits.x), second = __uint_as_float(bits.y);
#pragma unroll
    for (const int part : {high, middle}) {
      of[part][i] = ptx::round_pair(first, second, true);
      first -= __uint_as_float(of[part][i] << 16);
      second -= __uint_as_float(of[part][i] & 0xFFFF0000);
    }
    const std::uint32_t a = __float_as_uint(first), b = __float_as_uint(second);
    of[low][i] = ((a | b) & 0xFFFF) == 0 ? __byte_perm(a, b, 0x7632) : ~0U;
  }
};

template <MmaTile Tile>
class Fp32Product {
  static constexpr int rows = WarpTile<Tile>::rows, cols = WarpTile<Tile>::cols;

 public:
  WarpTile<Tile> tile;

  template <class Visit>
  __device__ __forceinline__ void visit_multiply(const Job& job, int k_stage, Visit visit) {
    const WarpWeight<Tile> weight(job, Type::fp32, tile, tile.lane / 4 * 4);
    int slice = k_stage * Tile.depth() + tile.k_share;
    visit.template operator()<std::uint32_t>([&](ptx::SharedAddress stage) {
      add_slice(stage, weight, job.weight.pattern, slice);
      slice += Tile.depth();
    });
  }

  /// Call this once the sums are whole.
  __device__ __forceinline__ void redo_sums_that_are_not_finite(const Job& job, Origin origin) {
    const Origin first = origin.moved(tile.feature + tile.lane / 4, tile.token + tile.lane % 4 * 2);
    const auto token_of = [&](int i) { return first.token + i / 4 % cols * 8 + i % 2; };
    const auto row_of = [&](int i) {
      return first.feature + i / 4 / cols * job.second_half<WarpTile<Tile>::row_step>() + i / 2 % 2 * 8;
    };
    std::uint64_t wanted = 0;
#pragma unroll
    for (int i = 0; i < 4 * rows * cols; ++i) wanted |= std::uint64_t{!isfinite(__uint_as_float(tile.sum(i)))} << i;
#pragma unroll 1
    for (; wanted != 0; wanted &= wanted - 1) {
      const int index = __ffsll(static_cast<long long>(wanted)) - 1;
      if (token_of(index) >= origin.token_end || row_of(index) >= job.weight.rows) continue;
      const std::uint32_t sum = __float_as_uint(dot(job, origin.batch, token_of(index), row_of(index)));
#pragma unroll
      for (int i = 0; i < 4 * rows * cols; ++i) tile.sum(i) = i == index ? sum : tile.sum(i);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static float dot(const Job& job, int batch, int token, int row) {
    const TwoFour weight{job.weight};
    const int slots = weight.group_size() / 2;
    double sum = 0;
#pragma unroll 1
    for (int kept = 0; kept < weight.kept(); ++kept) {
      const int group = slots == 2 ? kept / 2 : kept;
      const int col = 2 * slots * group + kept_position(weight.pattern, weight.nibble(batch, row, group), kept % 2);
      if (col < weight.cols) sum += double{weight.values<float>(batch, row)[kept]} * job.x.at<float>(batch, token, col);
    }
    return static_cast<float>(sum);
  }

  /// A slice's metadata as the 16-bit instruction wants it from the first two lanes of four. A block's words for groups
  /// 4 to 7 follow those for 0 to 3, and those from 8 on lie 128 bytes further.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_word(ptx::SharedAddress stage,
                                                                   const WarpWeight<Tile>& weight, Pattern pattern,
                                                                   int slice, int row) const {
    const auto word_at = [&](unsigned byte) { return weight.load_word(stage + byte, tile.k_share, row); };
    if (pattern == Pattern::two_of_four) return word_at(slice % 2 * 128 + tile.lane % 2 * 4);
    // Two 1:2 groups, each 0x4 or 0xE, make one 2:4 group, whose second position is 2 or 3.
    const auto joined = [](std::uint32_t word) {
      const std::uint32_t nibbles = (word >> 1 & 0x01010101) | (word >> 3 & 0x04040404);
      return nibbles | nibbles >> 4;
    };
    return __byte_perm(joined(word_at(tile.lane % 2 * 128)), joined(word_at(tile.lane % 2 * 128 + 4)), 0x6240) |
           0x88888888;
  }

  __device__ __forceinline__ void add_slice(ptx::SharedAddress stage, const WarpWeight<Tile>& weight, Pattern pattern,
                                            int slice) {
    const unsigned quad = tile.lane / 4, byte = tile.lane % 4 * 8;
    Parts a[rows];
    std::uint32_t words[rows];
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      words[row] = load_word(stage, weight, pattern, slice, row);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[row].split(i, ptx::load_shared_pair(
                            stage + weight.value_at(row, quad + i % 2 * 8, 64 * tile.k_share + i / 2 * 32 + byte)));
    }
#pragma unroll
    for (int col = 0; col < cols; ++col) {
      Parts b;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        b.split(i, ptx::load_shared_pair(stage + tile.x_at(col, quad, slice_bytes * tile.k_share + 32 * i + byte)));
      std::uint32_t partial[rows][4]{};
      const auto multiply = [&](int of_a, int of_b) {
#pragma unroll
        for (int row = 0; row < rows; ++row)
          ptx::sparse_mma<Type::bf16, 0>(partial[row], a[row].of[of_a], b.of[of_b], words[row]);
      };
      // The small products go first, or each would be truncated to the last place of the largest.
      multiply(Parts::low, Parts::high);
      multiply(Parts::high, Parts::low);
      multiply(Parts::middle, Parts::middle);
      multiply(Parts::middle, Parts::high);
      multiply(Parts::high, Parts::middle);
      multiply(Parts::high, Parts::high);
#pragma unroll
      for (int i = 0; i < 4 * rows; ++i) {
        std::uint32_t& sum = tile.sums[i / 4][col][i % 4];
        sum = __float_as_uint(__uint_as_float(sum) + __uint_as_float(partial[i / 4][i % 4]));
      }
    }
  }
};

}  // namespace spmul::cuda
