// How a warp of the narrow or the mma.sp kernel writes the warp tile that it owns.
//
// Nothing overlaps the end of a short kernel, so results go from registers straight to memory, with no barrier. For a
// plain output, a store writes 16 elements, which are one sector, in each of 8 lines along the contiguous axis.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/epilogue/accumulators.cuh"

namespace spmul::cuda {

template <WarpGrid Warps>
class WarpWriter {
 public:
  /// This works out the addresses. A kernel with registers to spare constructs it while waiting for its first stage.
  __device__ __forceinline__ WarpWriter(const Job& job, Origin tile, int warp) : job_(job), tile_(tile), warp_(warp) {
    const int lane = threadIdx.x % 32, line = lane / 4, column = lane % 2 * 8 + lane / 2 % 2 * 4;
    const int feature = tile.feature + first_feature() + (job.tokens_contiguous_in_out ? line : column);
    const int token = job.tokens_contiguous_in_out ? column : line, start = tile.token + first_token();
    features_left_ = static_cast<int>(job.features()) - feature;
    tokens_left_ = min(static_cast<int>(job.tokens()) - start, Warps.warp_tokens()) - token;
    corner_ = &job.out.at<std::uint16_t>(tile.batch, start + token, feature);
    ptx::materialize(features_left_);
    ptx::materialize(tokens_left_);
    ptx::materialize(corner_);
  }

  template <class Registers>
  __device__ __forceinline__ void write(WarpSums<Registers> sums, OperandView operands) const {
    operands = operands.from(first_feature(), first_token());
    if (!job_.is_plain) {
      return sums.finish_generally(job_, operands,
                                   {tile_.batch, tile_.feature + first_feature(), tile_.token + first_token()});
    }
    sums.finish_plainly(job_, operands, [&](const auto& pairs, int feature, int token) {
      job_.tokens_contiguous_in_out ? store_along_tokens(pairs, feature, token)
                                    : store_along_features(pairs, feature, token);
    });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int first_feature() const {
    return Warps.row_of(warp_) * Warps.warp_features();
  }
  [[nodiscard]] __device__ __forceinline__ int first_token() const {
    return Warps.column_of(warp_) * Warps.warp_tokens();
  }

  template <int Count>
  __device__ __forceinline__ void store_along_features(const std::uint32_t (&pairs)[Count], int feature,
                                                       int token) const {
#pragma unroll
    for (int i = 0; i < Count; i += 2, token += 8) {
      store(corner_ + token * job_.out.row_stride + feature, ptx::transposed(pairs[i]), ptx::transposed(pairs[i + 1]),
            feature < features_left_ && token < tokens_left_);
    }
  }

  template <int Count>
  __device__ __forceinline__ void store_along_tokens(const std::uint32_t (&pairs)[Count], int feature,
                                                     int token) const {
#pragma unroll
    for (int i = 0; i < Count; i += 4, token += 16) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store(corner_ + (feature + 8 * half) * job_.out.col_stride + token, pairs[i + half],
              i + 2 < Count ? pairs[i + 2 + half] : 0, feature + 8 * half < features_left_ && token < tokens_left_);
      }
    }
  }

  /// Of two 8x8 matrices side by side, an even lane takes four elements of the left and an odd lane of the right.
  __device__ __forceinline__ static void store(std::uint16_t* to, std::uint32_t left, std::uint32_t right,
                                               bool exists) {
    const bool is_odd = threadIdx.x % 2 != 0;
    const std::uint32_t neighbours = __shfl_xor_sync(~0U, is_odd ? left : right, 1);
    ptx::store_if(exists, to, {is_odd ? neighbours : left, is_odd ? right : neighbours});
  }

  const Job& job_;
  Origin tile_;
  int warp_, features_left_, tokens_left_;
  std::uint16_t* corner_;
};

}  // namespace spmul::cuda
