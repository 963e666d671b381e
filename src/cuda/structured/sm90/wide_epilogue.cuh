// How a warpgroup of the wide kernel writes its part of a tile, one chunk of 64 features by 32 tokens at a time.
#pragma once

#include "cuda/structured/epilogue/accumulators.cuh"
#include "cuda/structured/sm90/pipeline.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class ChunkWriter {
  using Sums = WarpSums<Accumulators<Tile>>;
  static_assert(Sums::chunk_tokens == most_chunk_tokens);

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ ChunkWriter(const HopperJob& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ void write(Origin tile) {
    const int first_feature = warp_ / 4 * Tile.m_tiles() * wgmma_m;
    const Origin origin{tile.batch, tile.feature + first_feature, tile.token};
    const OperandView operands = shared_header<Tile>().operands.view().from(first_feature + warp_ % 4 * 16, 0);
    if constexpr (Tile.has_general_epilogue()) {
      if (launch_.store_buffers == 0) {
        const Origin own{origin.batch, origin.feature + static_cast<int>(warp_ % 4 * 16), origin.token};
        return Sums(accumulators_).finish_generally(launch_.job, operands, own);
      }
    }
    store_through_tma(origin, operands);
  }

  /// Shared memory must outlive the stores that read it.
  __device__ __forceinline__ static void finish() { ptx::wait_for_store_reads<0>(); }

 private:
  /// The stores drain while the next tile is multiplied, as far as the store buffers reach. TMA drops what lies
  /// outside.
  __device__ __forceinline__ void store_through_tma(Origin origin, OperandView operands) {
    const bool along_tokens = launch_.job.tokens_contiguous_in_out;
    ptx::SharedAddress first_buffer = buffers(), row = row_in_buffer(along_tokens);
    ptx::materialize(first_buffer);
    ptx::materialize(row);
    Sums(accumulators_).finish_plainly(launch_.job, operands, [&](const Sums::Pairs& pairs, int feature, int token) {
      const ptx::SharedAddress buffer = first_buffer + next_buffer_ * store_buffer_bytes;
      next_buffer_ = next_buffer_ + 1 == launch_.store_buffers ? 0 : next_buffer_ + 1;
      ptx::store_matrices(buffer + row, pairs, !along_tokens);
      // The next 16 tokens are 32 bytes or 16 rows further on, and the swizzle makes that an exclusive or.
      ptx::store_matrices(buffer + (row ^ (along_tokens ? 32 : 16 * 128)), pairs + 4, !along_tokens);
      ptx::fence_for_tma();
      // The barrier below then also tells everyone that the next chunk's buffer is free. The count of stores that may
      // be pending must be a constant, so there is a wait for 7, 5 and 3 buffers.
      ptx::wait_for_store_reads<most_store_buffers - 2>();
      ptx::wait_for_store_reads<most_store_buffers - 4>(launch_.store_buffers < most_store_buffers);
      ptx::wait_for_store_reads<fewest_store_buffers - 2>(launch_.store_buffers < most_store_buffers - 2);
      sync_warpgroup();
      feature += origin.feature;
      token += origin.token;
      if (warp_ % 4 == 0 && ptx::elect_one()) {
        ptx::store_box(launch_.out, {along_tokens ? token : feature, along_tokens ? feature : token, origin.batch},
                       buffer);
      }
    });
  }

  /// This lane's row for stmatrix, in TMA's swizzled box, for the first 16 tokens of its warp's 16 features.
  [[nodiscard]] __device__ __forceinline__ unsigned row_in_buffer(bool along_tokens) const {
    const unsigned row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
    const unsigned feature_eight = warp_ % 4 * 2 + matrix % 2, token_eight = matrix / 2;
    return along_tokens ? (8 * feature_eight + row) * 64 + 16 * (token_eight ^ row / 2)
                        : (8 * token_eight + row) * 128 + 16 * (feature_eight ^ row);
  }

  /// This warpgroup's share of the shared memory that follows the stages.
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress buffers() const {
    const int stage_bytes =
        launch_.config.stages * Tile.x_bytes() + Tile.weight_buffers(launch_.config.stages) * launch_.weight_pitch;
    return shared_header<Tile>().stages() + stage_bytes + warp_ / 4 * launch_.store_buffers * store_buffer_bytes;
  }

  __device__ __forceinline__ void sync_warpgroup() const { ptx::sync_threads<128>(1 + warp_ / 4); }

  const HopperJob& launch_;
  Accumulators<Tile> accumulators_;
  unsigned warp_;
  int next_buffer_ = 0;
};

}  // namespace spmul::cuda
