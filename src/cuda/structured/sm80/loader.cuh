// Fills the stages of the mma.sp kernel.
//
// Rows beyond the tokens or the features are left as they are, since they reach only sums that are never written.
// What lies beyond k is zeroed.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/scheduler/scheduler.cuh"
#include "cuda/structured/sm80/tiles.hpp"

namespace spmul::cuda {

/// Where a byte of a row lies in a box. Permuting each row's 16-byte units keeps ldmatrix free of bank conflicts,
/// and also loads of 32 bytes from each of four rows. Padding would too, but cp.async slows down when a line of its
/// source straddles two lines of shared memory.
__device__ __forceinline__ unsigned swizzled(unsigned pitch, unsigned row, unsigned byte) {
  return row * pitch + (byte ^ 16 * ((pitch == 64 ? row / 2 % 2 : row % 4) * 2 + row / 4 % 2));
}

/// This thread's 16-byte column of a box of `Rows` rows, which moves along k.
template <int Rows, int RowBytes>
class RowCopier {
  static constexpr int threads_per_row = RowBytes / 16, rows_at_once = MmaTile::threads / threads_per_row;
  static_assert(rows_at_once % 8 == 0, "a thread's rows share one swizzle");

 public:
  /// `first` is the box's corner at k = 0, and `rows` counts from it to the matrix's end.
  __device__ __forceinline__ RowCopier(const void* first, std::int64_t pitch, std::int64_t rows, int k_stage)
      : from_(static_cast<const std::byte*>(first) + row() * pitch + std::int64_t{k_stage} * RowBytes + byte()),
        step_(rows_at_once * pitch),
        rows_left_(min(static_cast<int>(rows), Rows) - row()) {}

  __device__ __forceinline__ void copy_whole(ptx::SharedAddress box) const {
    for_each(box, [](ptx::SharedAddress to, const std::byte* from) { ptx::copy_async(to, from); });
  }

  /// For a box of which only `bytes` of each row exist, a multiple of 16.
  __device__ __forceinline__ void copy_part(ptx::SharedAddress box, std::int64_t bytes) const {
    for_each(box, [&](ptx::SharedAddress to, const std::byte* from) { ptx::copy_async(to, from, byte() < bytes); });
  }

  __device__ __forceinline__ void prefetch() const {
    for_each(0, [](ptx::SharedAddress, const std::byte* from) { ptx::prefetch_to_l2(from); });
  }

  __device__ __forceinline__ void advance() { from_ += RowBytes; }

 private:
  __device__ __forceinline__ static int row() { return threadIdx.x / threads_per_row; }
  __device__ __forceinline__ static int byte() { return threadIdx.x % threads_per_row * 16; }

  template <class Copy>
  __device__ __forceinline__ void for_each(ptx::SharedAddress box, Copy copy) const {
    const std::byte* from = from_;
#pragma unroll
    for (int below = 0; below < Rows; below += rows_at_once, from += step_) {
      if (below < rows_left_) copy(box + swizzled(RowBytes, row(), byte()) + below * RowBytes, from);
    }
  }

  const std::byte* from_;
  std::int64_t step_;
  int rows_left_;
};

/// Each format's file defines its copier. That has prefetch(), and copy_and_advance<IsWhole>(stage, job, k_stage),
/// where a whole stage lies inside the weight along k.
template <MmaTile Tile, class Format = FormatOf<Tile>>
class WeightCopier;

/// Fetches x an element at a time, for any strides. Neighbouring lanes follow the axis whose elements lie closer.
template <class Bits>
__device__ __forceinline__ void gather(const View& x, Origin origin, int first_col, int most_tokens, int row_words,
                                       ptx::SharedAddress box) {
  constexpr int per_word = 4 / sizeof(Bits), words_at_once = sizeof(Bits) == 1 ? 2 : 4, step = 8;
  const int tokens = min(most_tokens, origin.token_end - origin.token), cols = x.cols;
  const std::int64_t stride = x.col_stride;
  const bool along_tokens = tokens >= step && llabs(x.row_stride) < llabs(stride);
#pragma unroll 1
  for (int token = along_tokens ? threadIdx.x % 32 : threadIdx.x / step; token < tokens; token += 32) {
    const Bits* row = &x.at<Bits>(origin.batch, origin.token + token, 0);
#pragma unroll 1
    for (int word = along_tokens ? threadIdx.x / 32 : threadIdx.x % step; word < row_words;
         word += words_at_once * step) {
      std::uint32_t bits[words_at_once]{};
#pragma unroll
      for (int i = 0; i < words_at_once * per_word; ++i) {
        const int col = first_col + (word + i / per_word * step) * per_word + i % per_word;
        if (col < cols) bits[i / per_word] |= std::uint32_t{row[col * stride]} << (i % per_word * 8 * sizeof(Bits));
      }
#pragma unroll
      for (int i = 0; i < words_at_once; ++i)
        ptx::store_shared(box + swizzled(4 * row_words, token, 4 * (word + i * step)), bits[i]);
    }
  }
}

template <MmaTile Tile>
class MmaLoader {
  static constexpr int x_row_bytes = Tile.depth() * slice_bytes;

 public:
  /// Loads the stages from `first` to `end` along k.
  __device__ __forceinline__ MmaLoader(const Job& job, Origin origin, int first, int end)
      : job_(job),
        origin_(origin),
        weight_(job, origin, first),
        x_(job.x.address(origin.batch, origin.token, 0), job.x.row_stride * size_of(job.x.type),
           origin.token_end - origin.token, first),
        k_stage_(first),
        end_(end),
        whole_end_(job.x.has_aligned_rows(16)
                       ? min(end, static_cast<int>(job.x.cols * size_of(job.x.type) / x_row_bytes))
                       : 0) {}

  /// Starts the first values on their way into L2, which is safe before the previous kernel has ended.
  __device__ __forceinline__ void prefetch() const {
    if (k_stage_ < whole_end_) weight_.prefetch();
  }

  /// Starts the next stage's copies as one group, which is empty when there is no such stage.
  template <class Bits>
  __device__ __forceinline__ void load_next(ptx::SharedAddress stage) {
    if (k_stage_ < whole_end_) {
      weight_.template copy_and_advance<true>(stage, job_, k_stage_);
      x_.copy_whole(stage);
    } else if (k_stage_ < end_) {
      weight_.template copy_and_advance<false>(stage, job_, k_stage_);
      load_irregular_x<Bits>(stage);
    }
    ptx::commit_copies();
    x_.advance();
    ++k_stage_;
  }

 private:
  template <class Bits>
  __device__ __forceinline__ void load_irregular_x(ptx::SharedAddress stage) const {
    const View& x = job_.x;
    const std::int64_t bytes = x.cols * size_of(x.type) - std::int64_t{k_stage_} * x_row_bytes;
    // cp.async can take part of 16 bytes, but compute-sanitizer then reports the rest as read.
    if (x.has_aligned_rows(16) && bytes % 16 == 0) return x_.copy_part(stage, bytes);
    gather<Bits>(x, origin_, k_stage_ * (x_row_bytes / sizeof(Bits)), Tile.tokens, x_row_bytes / 4, stage);
  }

  const Job& job_;
  Origin origin_;
  WeightCopier<Tile> weight_;
  RowCopier<Tile.tokens, x_row_bytes> x_;
  int k_stage_, end_;
  int whole_end_;  ///< The stages before this are whole and aligned.
};

}  // namespace spmul::cuda
