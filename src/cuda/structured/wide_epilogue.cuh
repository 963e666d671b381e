// How a warpgroup of the wide kernel writes its part of a tile, one chunk of 64 features by 32 tokens at a time.
//
// The tensor cores idle meanwhile, and with two warps to a scheduler a branch costs as much as a chunk's arithmetic.
// So each common epilogue has a loop of its own, and what still varies inside one is predicated.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/structured/hopper_ring.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class ChunkWriter {
  static_assert(Tile.tokens % chunk::tokens == 0 && chunk::features == metadata::band_rows);
  static constexpr unsigned chunks_per_band = Tile.tokens / chunk::tokens, chunks = Tile.bands() * chunks_per_band;
  static constexpr int chunk_registers = chunk::features * chunk::tokens / 128;
  using Sums = std::uint32_t[chunk_registers];
  using Values = float[chunk_registers];

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ ChunkWriter(const HopperJob& launch, int warp) : launch_(launch), warp_(warp) {}

  __device__ __forceinline__ void write(Origin tile) {
    if constexpr (Tile.has_general_epilogue()) {
      if (launch_.slots == 0) return store_generally(tile);
    }
    if (!launch_.job.has_terms) return store_through_tma(tile, [](Values&, TermsView) {});
    const Activation& activation = launch_.job.epilogue.activation;
    if (activation.scale == 1) {
      switch (activation.kind) {
        case Activation::identity: return store_activated<Activation::identity>(tile);
        case Activation::relu: return store_activated<Activation::relu>(tile);
        case Activation::gelu: return store_activated<Activation::gelu>(tile);
        case Activation::gelu_tanh: return store_activated<Activation::gelu_tanh>(tile);
        case Activation::silu: return store_activated<Activation::silu>(tile);
        default: break;
      }
    }
    store_through_tma(tile, [&](Values& values, TermsView terms) {
      apply_terms(values, terms);
      activate_fast(activation, values);
    });
  }

  /// Shared memory must outlive the stores that read it.
  __device__ __forceinline__ static void finish() { ptx::wait_for_store_reads<0>(); }

 private:
  /// Calls visit(sums, the chunk's first feature and token in the tile).
  template <class Visit>
  __device__ __forceinline__ void for_each_chunk(Visit visit) const {
#pragma unroll 1
    for (unsigned index = 0; index < chunks; ++index) {
      Sums sums;
      read_accumulators<0, chunks>(index, sums);
      visit(sums, (warp_ / 4 * Tile.bands() + index / chunks_per_band) * chunk::features,
            index % chunks_per_band * chunk::tokens);
    }
  }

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

  __device__ __forceinline__ void store_generally(Origin tile) const {
    const StagedTile<chunk::features, chunk::tokens> staged(launch_.job);
    std::uint32_t* words = slots(chunk::fewest_slots);
    for_each_chunk([&](const Sums& sums, int feature, int token) {
#pragma unroll
      for (int i = 0; i < chunk_registers; i += 4) staged.store_fragment(words, warp_ % 4 * 16, 2 * i, sums + i);
      sync_warpgroup();
      detail::finish_generally<chunk::features, chunk::tokens, 1>(
          launch_.job, shared_header<Tile>().terms.from(feature, token),
          {tile.batch, tile.feature + feature, tile.token + token}, {static_cast<int>(threadIdx.x % 128), 128}, 1,
          [&](int, int word) { return *reinterpret_cast<const uint4*>(words + word); });
      sync_warpgroup();
    });
  }

  template <Activation::Kind Kind>
  __device__ __forceinline__ void store_activated(Origin tile) {
    store_through_tma(tile, [&](Values& values, TermsView terms) {
      apply_terms(values, terms);
      activate_as<Kind>(launch_.job.epilogue.activation, values);
    });
  }

  __device__ __forceinline__ void apply_terms(Values& values, TermsView terms) const {
    const int lane = threadIdx.x % 32;
    const float2 *by_feature = terms.by_feature + warp_ % 4 * 16 + lane / 4, *by_token = terms.by_token + lane % 4 * 2;
    const float2 rows[] = {by_feature[0], by_feature[8]};
    if (launch_.job.has_token_terms) {
#pragma unroll
      for (int i = 0; i < chunk_registers; ++i)
        values[i] = TermsView::apply(values[i], rows[i / 2 % 2], by_token[i / 4 * 8 + i % 2]);
    } else {
#pragma unroll
      for (int i = 0; i < chunk_registers; ++i) values[i] = TermsView::apply(values[i], rows[i / 2 % 2]);
    }
  }

  /// The stores drain while the next tile is multiplied, as far as the slots reach. TMA drops what lies outside.
  template <class Transform>
  __device__ __forceinline__ void store_through_tma(Origin tile, Transform transform) {
    const Job& job = launch_.job;
    const bool along_tokens = job.tokens_contiguous_in_out;
    ptx::SharedAddress first_slot = ptx::shared_address(slots(launch_.slots)), row = row_in_slot(along_tokens);
    ptx::settle(first_slot);
    ptx::settle(row);
    for_each_chunk([&](const Sums& sums, int feature, int token) {
      Values values;
#pragma unroll
      for (int i = 0; i < chunk_registers; ++i) values[i] = ptx::to_float(sums[i], job.weight.type == Type::int8);
      transform(values, shared_header<Tile>().terms.from(feature, token));

      const ptx::SharedAddress slot = first_slot + slot_ * chunk::slot_bytes;
      slot_ = slot_ + 1 == launch_.slots ? 0 : slot_ + 1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] =
              ptx::round_pair(values[8 * half + 2 * i], values[8 * half + 2 * i + 1], job.out.type == Type::bf16);
        ptx::store_matrices(slot + (row ^ half * (along_tokens ? 32 : 16 * 128)), pairs, !along_tokens);
      }
      ptx::fence_for_tma();
      // The barrier below then also tells everyone that the next chunk's slot is free.
      ptx::wait_for_store_reads<chunk::most_slots - 2>();
      ptx::wait_for_store_reads<chunk::most_slots - 4>(launch_.slots < chunk::most_slots);
      ptx::wait_for_store_reads<chunk::fewest_slots - 2>(launch_.slots < chunk::most_slots - 2);
      sync_warpgroup();
      feature += tile.feature;
      token += tile.token;
      if (warp_ % 4 == 0 && ptx::elect_one()) {
        ptx::store_box(launch_.out, {along_tokens ? token : feature, along_tokens ? feature : token, tile.batch}, slot);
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
  [[nodiscard]] __device__ __forceinline__ std::uint32_t* slots(int count) const {
    const int ring_bytes =
        launch_.config.stages * Tile.x_bytes() + Tile.weight_buffers(launch_.config.stages) * launch_.weight_pitch;
    return shared_header<Tile>().stages() + (ring_bytes + warp_ / 4 * count * chunk::slot_bytes) / 4;
  }

  __device__ __forceinline__ void sync_warpgroup() const { ptx::sync_threads<128>(1 + warp_ / 4); }

  const HopperJob& launch_;
  unsigned warp_;
  int slot_ = 0;
};

}  // namespace spmul::cuda
