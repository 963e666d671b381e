// How a warpgroup of the wide kernel writes its part of a tile, one chunk of 64 features by 32 tokens at a time.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/structured/epilogue/accumulators.cuh"
#include "cuda/structured/sm90/consumer.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class ChunkWriter {
  using Sums = WarpSums<Accumulators<Tile>>;
  static_assert(Sums::chunk_tokens == chunk::tokens && chunk::features == metadata::band_rows);

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ ChunkWriter(const HopperJob& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ void write(Origin tile) {
    const int first_feature = warp_ / 4 * Tile.bands() * chunk::features;
    const Origin origin{tile.batch, tile.feature + first_feature, tile.token};
    const TermsView terms = shared_header<Tile>().terms.view().from(first_feature + warp_ % 4 * 16, 0);
    if constexpr (Tile.has_general_epilogue()) {
      if (launch_.slots == 0) {
        const Origin own{origin.batch, origin.feature + static_cast<int>(warp_ % 4 * 16), origin.token};
        return Sums(accumulators_).finish_generally(launch_.job, terms, own);
      }
    }
    store_through_tma(origin, terms);
  }

  /// Shared memory must outlive the stores that read it.
  __device__ __forceinline__ static void finish() { ptx::wait_for_store_reads<0>(); }

 private:
  /// The stores drain while the next tile is multiplied, as far as the slots reach. TMA drops what lies outside.
  __device__ __forceinline__ void store_through_tma(Origin origin, TermsView terms) {
    const bool along_tokens = launch_.job.tokens_contiguous_in_out;
    ptx::SharedAddress first_slot = slots(), row = row_in_slot(along_tokens);
    ptx::settle(first_slot);
    ptx::settle(row);
    Sums(accumulators_).finish_plainly(launch_.job, terms, [&](const Sums::Pairs& pairs, int feature, int token) {
      const ptx::SharedAddress slot = first_slot + slot_ * chunk::slot_bytes;
      slot_ = slot_ + 1 == launch_.slots ? 0 : slot_ + 1;
      ptx::store_matrices(slot + row, pairs, !along_tokens);
      ptx::store_matrices(slot + (row ^ (along_tokens ? 32 : 16 * 128)), pairs + 4, !along_tokens);
      ptx::fence_for_tma();
      // The barrier below then also tells everyone that the next chunk's slot is free.
      ptx::wait_for_store_reads<chunk::most_slots - 2>();
      ptx::wait_for_store_reads<chunk::most_slots - 4>(launch_.slots < chunk::most_slots);
      ptx::wait_for_store_reads<chunk::fewest_slots - 2>(launch_.slots < chunk::most_slots - 2);
      sync_warpgroup();
      feature += origin.feature;
      token += origin.token;
      if (warp_ % 4 == 0 && ptx::elect_one()) {
        ptx::store_box(launch_.out, {along_tokens ? token : feature, along_tokens ? feature : token, origin.batch},
                       slot);
      }
    });
  }

  /// This lane's row for stmatrix, in TMA's swizzled box, for the first 16 tokens of its warp's 16 features.
  [[nodiscard]] __device__ __forceinline__ unsigned row_in_slot(bool along_tokens) const {
    const unsigned row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
    const unsigned feature_eight = warp_ % 4 * 2 + matrix % 2, token_eight = matrix / 2;
    return along_tokens ? (8 * feature_eight + row) * 64 + 16 * (token_eight ^ row / 2)
                        : (8 * token_eight + row) * 128 + 16 * (feature_eight ^ row);
  }

  /// This warpgroup's share of what follows the ring.
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress slots() const {
    const int ring_bytes =
        launch_.config.stages * Tile.x_bytes() + Tile.weight_buffers(launch_.config.stages) * launch_.weight_pitch;
    return shared_header<Tile>().stages() + ring_bytes + warp_ / 4 * launch_.slots * chunk::slot_bytes;
  }

  __device__ __forceinline__ void sync_warpgroup() const { ptx::sync_threads<128>(1 + warp_ / 4); }

  const HopperJob& launch_;
  Accumulators<Tile> accumulators_;
  unsigned warp_;
  int slot_ = 0;
};

}  // namespace spmul::cuda
