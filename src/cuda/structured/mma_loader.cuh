// Fills a stage of the mma.sp kernel.
//
// Rows beyond the tokens or the features are left as they are, since they reach only sums that are never written.
// What lies beyond k is zeroed.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/job.hpp"
#include "cuda/structured/schedule.hpp"
#include "cuda/structured/tiles.hpp"

namespace spmul::cuda {

/// Where this warp's share of a stage starts.
template <MmaTile Tile>
struct WarpPlace {
  int feature = threadIdx.x / 32 % Tile.feature_warps * (Tile.features / Tile.feature_warps);
  int token = threadIdx.x / 32 / Tile.feature_warps % Tile.token_warps * (Tile.tokens / Tile.token_warps);
  int slice = threadIdx.x / 32 / Tile.feature_warps / Tile.token_warps;
};

/// Each thread fetches the metadata that it will give to the instruction. This is that word's offset in a stage.
template <MmaTile Tile>
__device__ __forceinline__ int own_word(int fragment, int block) {
  return Tile.metadata_start() + 4 * ((block * Tile.feature_fragments() + fragment) * MmaTile::threads + threadIdx.x);
}

struct Strided {
  const void* first;
  std::int64_t token_stride, k_stride;
  int cols;
};

struct Panel {
  std::uint32_t* words;
  int tokens, row_words, pitch;
};

/// Fetches x an element at a time, for any strides. Neighbouring lanes follow the axis whose elements lie closer.
/// Inlined, its addresses would crowd the sums out of the registers.
template <class Bits>
__device__ __noinline__ void gather(Strided x, int k_stage, Panel panel) {
  constexpr int per_word = 4 / sizeof(Bits), words_at_once = 4, step = 8;
  const bool along_tokens = panel.tokens >= step && llabs(x.token_stride) < llabs(x.k_stride);
  const int first_word = along_tokens ? threadIdx.x / 32 : threadIdx.x % step;
#pragma unroll 1
  for (int token = along_tokens ? threadIdx.x % 32 : threadIdx.x / step; token < panel.tokens; token += 32) {
    const Bits* row = static_cast<const Bits*>(x.first) + token * x.token_stride;
#pragma unroll 1
    for (int word = first_word; word < panel.row_words; word += words_at_once * step) {
      std::uint32_t bits[words_at_once]{};
#pragma unroll
      for (int i = 0; i < words_at_once * per_word; ++i) {
        const int k = (k_stage * panel.row_words + word + i / per_word * step) * per_word + i % per_word;
        if (k < x.cols) bits[i / per_word] |= std::uint32_t{row[k * x.k_stride]} << (i % per_word * 8 * sizeof(Bits));
      }
#pragma unroll
      for (int i = 0; i < words_at_once; ++i) panel.words[token * panel.pitch + word + i * step] = bits[i];
    }
  }
}

template <MmaTile Tile>
class MmaLoader {
  static constexpr int x_row_bytes = Tile.depth() * slice_bytes, value_row_bytes = Tile.depth() * slice_value_bytes;

 public:
  __device__ __forceinline__ MmaLoader(const Job& job, Origin origin)
      : job_(job),
        origin_(origin),
        x_is_aligned_(job.x.has_aligned_rows(16)),
        values_{job.weight.values(origin.batch, origin.feature), job.weight.row_bytes(), job.weight.row_bytes(),
                static_cast<int>(job.features()) - origin.feature} {
    const int element = size_of(job.weight.type);
    x_ = {static_cast<const std::byte*>(job.x.data) + job.x.offset(origin.batch, origin.token, 0) * element,
          job.x.row_stride * element, job.x.cols * element, static_cast<int>(job.tokens()) - origin.token};
  }

  /// Into L2, which is safe before the previous kernel has ended.
  __device__ __forceinline__ void prefetch_values(int stages) const {
    constexpr int threads_per_row = MmaTile::threads / Tile.features;
    const int row = threadIdx.x / threads_per_row;
    const std::int64_t end = row < values_.count ? std::min<std::int64_t>(stages * value_row_bytes, values_.bytes) : 0;
#pragma unroll 1
    for (int byte = threadIdx.x % threads_per_row * 128; byte < end; byte += threads_per_row * 128) {
      ptx::prefetch_to_l2(values_.first + row * values_.pitch + byte);
    }
  }

  __device__ __forceinline__ void load(int k_stage, std::uint32_t* stage) const {
    const ptx::SharedAddress start = ptx::shared_address(stage);
    copy_rows<Tile.features, value_row_bytes, Tile.value_pitch()>(values_, k_stage, start + Tile.values_start());
    copy_metadata(k_stage, stage);
    if (x_is_aligned_) return copy_rows<Tile.tokens, x_row_bytes, Tile.x_pitch()>(x_, k_stage, start);
    const Panel panel{stage, std::min(x_.count, Tile.tokens), x_row_bytes / 4, Tile.x_pitch() / 4};
    const Strided x{x_.first, job_.x.row_stride, job_.x.col_stride, static_cast<int>(job_.x.cols)};
    switch (size_of(job_.weight.type)) {
      case 1: return gather<std::uint8_t>(x, k_stage, panel);
      case 2: return gather<std::uint16_t>(x, k_stage, panel);
      default: return gather<std::uint32_t>(x, k_stage, panel);
    }
  }

 private:
  struct Rows {
    const std::byte* first;
    std::int64_t pitch, bytes;
    int count;
  };

  template <int Count, int RowBytes, int Pitch>
  __device__ __forceinline__ static void copy_rows(const Rows& rows, int k_stage, ptx::SharedAddress to) {
    constexpr int threads_per_row = RowBytes / 16, rows_at_once = MmaTile::threads / threads_per_row;
    static_assert(Count % rows_at_once == 0);
    const int first_row = threadIdx.x / threads_per_row, byte = threadIdx.x % threads_per_row * 16;
    const std::int64_t offset = std::int64_t{k_stage} * RowBytes + byte;
    const int bytes = static_cast<int>(std::clamp<std::int64_t>(rows.bytes - offset, 0, 16));
    const std::byte* from = rows.first + first_row * rows.pitch + (bytes > 0 ? offset : 0);
#pragma unroll
    for (int row = 0; row < Count; row += rows_at_once, from += rows_at_once * rows.pitch) {
      if (first_row + row < rows.count) ptx::copy_async_16(to + (first_row + row) * Pitch + byte, from, bytes);
    }
  }

  __device__ __forceinline__ void copy_metadata(int k_stage, std::uint32_t* stage) const {
    const PackedView& weight = job_.weight;
    const WarpPlace<Tile> place;
    const int blocks = metadata_blocks_per_slice(weight.type);
    const int first_row = origin_.feature % metadata::block_rows + place.feature;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const int col_block = (k_stage * Tile.depth() + place.slice) * blocks + block;
      const std::uint32_t* words =
          weight.words(origin_.batch) + weight.block_start(origin_.feature / metadata::block_rows, col_block);
#pragma unroll
      for (int fragment = 0; fragment < Tile.feature_fragments(); ++fragment) {
        std::uint32_t* to = stage + own_word<Tile>(fragment, block) / 4;
        if (col_block < weight.col_blocks()) {
          ptx::copy_async_4(
              ptx::shared_address(to),
              words + metadata::word_of_lane(weight.is_eight_bit(), first_row + 16 * fragment, threadIdx.x % 32));
        } else {
          *to = metadata::padding_word;
        }
      }
    }
  }

  const Job& job_;
  Origin origin_;
  bool x_is_aligned_;
  Rows values_, x_;
};

}  // namespace spmul::cuda
