// How a warpgroup of the wide kernel writes its part of a tile, one chunk of 64 features by 32 tokens at a time.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/structured/hopper_ring.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class ChunkWriter {
  static_assert(Tile.tokens % chunk::tokens == 0 && chunk::features == metadata::band_rows);
  static constexpr int chunks_per_band = Tile.tokens / chunk::tokens;
  static constexpr int chunk_registers = chunk::features * chunk::tokens / 128;
  using Sums = std::uint32_t[chunk_registers];

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ ChunkWriter(const HopperJob& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ void write(Origin tile) {
#pragma unroll 1
    for (int index = 0; index < Tile.bands() * chunks_per_band; ++index) {
      const int feature = (warp_ / 4 * Tile.bands() + index / chunks_per_band) * chunk::features;
      const int token = index % chunks_per_band * chunk::tokens;
      const Origin origin{tile.batch, tile.feature + feature, tile.token + token};
      if (origin.feature >= launch_.job.features() || origin.token >= launch_.job.tokens()) continue;

      Sums sums;
      read_accumulators<0, Tile.bands() * chunks_per_band>(index, sums);
      const TermsView terms = shared_header<Tile>().terms.from(feature, token);
      if (!Tile.has_general_epilogue() || launch_.slots != 0) {
        store_through_tma(sums, terms, origin);
      } else {
        store_generally(sums, terms, origin);
      }
    }
  }

  /// Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void finish() const {
    if (is_leader()) ptx::wait_for_store_reads<0>();
  }

 private:
  /// Registers have no run-time index. Branching to 16 moves lets the rest of the epilogue be one short loop, which
  /// stays in the instruction cache.
  template <int First, int End>
  __device__ __forceinline__ static void read_accumulators(int index, Sums& sums) {
    if constexpr (First + 1 == End) {
      unrolled<chunk_registers>([&](auto i) { sums[i] = ptx::accumulator<First * chunk_registers + i>(); });
    } else if (constexpr int middle = (First + End) / 2; index < middle) {
      read_accumulators<First, middle>(index, sums);
    } else {
      read_accumulators<middle, End>(index, sums);
    }
  }

  __device__ __forceinline__ void store_generally(const Sums& sums, TermsView terms, Origin origin) const {
    const StagedTile<chunk::features, chunk::tokens> staged(launch_.job);
    std::uint32_t* tile = slots(chunk::fewest_slots);
#pragma unroll
    for (int i = 0; i < chunk_registers; i += 4) staged.store_fragment(tile, warp_ % 4 * 16, 2 * i, sums + i);
    sync_warpgroup();
    detail::finish_generally<chunk::features, chunk::tokens, 1>(
        launch_.job, terms, origin, {static_cast<int>(threadIdx.x % 128), 128}, 1,
        [&](int, int word) { return *reinterpret_cast<const uint4*>(tile + word); });
    sync_warpgroup();
  }

  /// The stores drain while the next tile is multiplied, as far as the slots reach.
  __device__ __forceinline__ void store_through_tma(const Sums& sums, TermsView terms, Origin origin) {
    std::uint32_t pairs[chunk_registers / 2];
    convert(sums, terms, pairs);
    const ptx::SharedAddress slot = ptx::shared_address(slots(launch_.slots)) + slot_ * chunk::slot_bytes;
    slot_ = slot_ + 1 == launch_.slots ? 0 : slot_ + 1;
    arrange(pairs, slot);
    ptx::fence_for_tma();
    // The barrier below then also tells everyone that the next chunk's slot is free.
    if (is_leader()) ptx::wait_for_store_reads<chunk::most_slots - 2>(launch_.slots - 2);
    sync_warpgroup();
    if (is_leader()) {
      ptx::store_box(launch_.out,
                     launch_.job.tokens_contiguous_in_out ? ptx::Corner{origin.token, origin.feature, origin.batch}
                                                          : ptx::Corner{origin.feature, origin.token, origin.batch},
                     slot);
    }
  }

  /// Applies the epilogue, and packs each two neighbouring tokens.
  __device__ __forceinline__ void convert(const Sums& sums, TermsView terms,
                                          std::uint32_t (&pairs)[chunk_registers / 2]) const {
    const Job& job = launch_.job;
    float values[chunk_registers];
    const auto each = [&](auto function) {
#pragma unroll
      for (int i = 0; i < chunk_registers; ++i) values[i] = function(i);
    };
    sums_to_floats(job, sums, values);
    if (job.has_terms) {
      const int lane = threadIdx.x % 32;
      const float2 *by_feature = terms.by_feature + warp_ % 4 * 16 + lane / 4,
                   *by_token = terms.by_token + lane % 4 * 2;
      if (job.has_token_terms) {
        each(
            [&](int i) { return TermsView::apply(values[i], by_feature[i / 2 % 2 * 8], by_token[i / 4 * 8 + i % 2]); });
      } else {
        each([&](int i) { return TermsView::apply(values[i], by_feature[i / 2 % 2 * 8]); });
      }
      activate_fast(job.epilogue.activation, values);
    }
    round_pairs(job, values, pairs);
  }

  /// Lays a chunk out as TMA's swizzled box. Each stmatrix takes 16 features by 16 tokens.
  __device__ __forceinline__ void arrange(const std::uint32_t (&pairs)[chunk_registers / 2],
                                          ptx::SharedAddress slot) const {
    const int row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
    const int feature_eight = warp_ % 4 * 2 + matrix % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token_eight = 2 * half + matrix / 2;
      if (launch_.job.tokens_contiguous_in_out) {
        ptx::store_matrices(slot + (8 * feature_eight + row) * 64 + 16 * (token_eight ^ row / 2), pairs + 4 * half);
      } else {
        ptx::store_matrices_transposed(slot + (8 * token_eight + row) * 128 + 16 * (feature_eight ^ row),
                                       pairs + 4 * half);
      }
    }
  }

  /// This warpgroup's share of what follows the ring.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t* slots(int count) const {
    const int ring_bytes =
        launch_.config.stages * Tile.x_bytes() + Tile.weight_buffers(launch_.config.stages) * launch_.weight_pitch;
    return shared_header<Tile>().stages() + (ring_bytes + warp_ / 4 * count * chunk::slot_bytes) / 4;
  }

  [[nodiscard]] __device__ __forceinline__ static bool is_leader() { return threadIdx.x % 128 == 0; }
  __device__ __forceinline__ void sync_warpgroup() const { ptx::sync_threads<128>(1 + warp_ / 4); }

  const HopperJob& launch_;
  int warp_;
  int slot_ = 0;
};

}  // namespace spmul::cuda
