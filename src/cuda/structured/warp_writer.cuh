// How the narrow and mma.sp kernels write a tile, once its owners have the sums.
//
// Nothing overlaps the end of a short kernel, so a plain output goes from a warp's registers straight to memory, with
// no barrier. A store writes 16 elements, which are one sector, in each of 8 lines along the output's contiguous axis.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/structured/staged_epilogue.cuh"
#include "cuda/structured/warp_sums.cuh"

namespace spmul::cuda {

template <WarpGrid Warps>
class WarpWriter {
 public:
  /// Works out the addresses, so a kernel that has the registers makes this while it waits for its first stage.
  __device__ __forceinline__ WarpWriter(const Job& job, Origin tile, int warp) : job_(job), tile_(tile), warp_(warp) {
    const int lane = threadIdx.x % 32, line = lane / 4, column = lane % 2 * 8 + lane / 2 % 2 * 4;
    const int feature = tile.feature + first_feature() + (job.tokens_contiguous_in_out ? line : column);
    const int token = job.tokens_contiguous_in_out ? column : line, start = tile.token + first_token();
    features_left_ = static_cast<int>(job.features()) - feature;
    tokens_left_ = min(static_cast<int>(job.tokens()) - start, Warps.patch_tokens()) - token;
    corner_ = &job.out.at<std::uint16_t>(tile.batch, start + token, feature);
    ptx::settle(features_left_);
    ptx::settle(tokens_left_);
    ptx::settle(corner_);
  }

  /// An owner calls this.
  template <class Registers>
  __device__ __forceinline__ void write_plainly(WarpSums<Registers> sums, TermsView terms) const {
    sums.finish(job_, terms.from(first_feature(), first_token()), [&](const auto& pairs, int feature, int token) {
      job_.tokens_contiguous_in_out ? store_along_tokens(pairs, feature, token)
                                    : store_along_features(pairs, feature, token);
    });
  }

  /// Every warp calls this, and takes a share of the features that its block owns.
  template <class Registers>
  __device__ __forceinline__ void write_generally(WarpSums<Registers> sums, TermsView terms, bool is_owner,
                                                  const Split& split, int part, std::uint32_t* stages) const {
    constexpr int threads = 32 * Warps.size();
    const int share = split.owned_rows * Warps.patch_features(), start = min(part * share, Warps.features);
    const StagedTile<Warps.features, Warps.tokens> staged(job_);
    ptx::sync_threads<threads>(1);  // The sums overwrite stages and letters that other warps may still be reading.
    if (is_owner) {
      sums.for_each_fragment([&](uint4 words, int feature, int token) {
        staged.store_fragment(stages, first_feature() - start + feature, first_token() + token, &words.x);
      });
    }
    ptx::sync_threads<threads>(1);
    finish_staged<Warps.features, Warps.tokens>(
        job_, terms.from(start, 0), {tile_.batch, tile_.feature + start, tile_.token},
        {static_cast<int>(threadIdx.x), threads}, stages, min(share, Warps.features - start));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int first_feature() const {
    return Warps.row_of(warp_) * Warps.patch_features();
  }
  [[nodiscard]] __device__ __forceinline__ int first_token() const {
    return Warps.column_of(warp_) * Warps.patch_tokens();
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
    ptx::store_global(to, {is_odd ? neighbours : left, is_odd ? right : neighbours}, exists);
  }

  const Job& job_;
  Origin tile_;
  int warp_, features_left_, tokens_left_;
  std::uint16_t* corner_;
};

}  // namespace spmul::cuda
