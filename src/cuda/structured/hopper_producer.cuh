// The one thread of a Hopper kernel that fills the ring.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/structured/hopper_ring.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class Producer {
 public:
  __device__ __forceinline__ Producer(const HopperJob& launch, ClusterPlace place)
      : launch_(launch),
        place_(place),
        slice_cols_(slice_bytes / size_of(launch.job.weight.type)),
        // A weight that is read once should not push x and the output out of L2.
        weight_policy_(launch.weight_is_read_once ? ptx::evict_first() : ptx::evict_normally()) {}

  /// Starts the weight on its way into L2, which is safe before the previous kernel has ended.
  __device__ __forceinline__ void prefetch_weight(Origin origin, int first, int end) const {
#pragma unroll 1
    for (int k_stage = first; k_stage < end; ++k_stage) {
      for_own_value_boxes(origin, k_stage, [&](int, ptx::Corner at) { ptx::prefetch_box(launch_.values, at); });
      ptx::prefetch_box(launch_.metadata, metadata_corner(origin, k_stage));
    }
  }

  __device__ __forceinline__ void load(Origin origin, int first, int end) {
    SharedHeader<Tile>& shared = shared_header<Tile>();
    const Type type = launch_.job.weight.type;
#pragma unroll 1
    for (int k_stage = first; k_stage < end; ++k_stage, cursor_.advance(launch_.config.stages)) {
      ptx::Barrier& full = shared.full[cursor_.stage];
      const ptx::SharedAddress stage = ptx::shared_address(shared.stages()) + cursor_.stage * Tile.stage_bytes(type);
      shared.empty[cursor_.stage].wait(cursor_.lap ^ 1);
      full.arrive_expecting(Tile.loaded_bytes(type));
      load_values(stage + Tile.x_bytes(), origin, k_stage, full);
      ptx::load_box(stage + Tile.x_bytes() + Tile.value_bytes(), launch_.metadata, metadata_corner(origin, k_stage),
                    full, weight_policy_);
      load_x(stage, origin, k_stage, full);
    }
  }

  /// A block must outlive the arrivals that its peers send to its barriers.
  __device__ __forceinline__ void wait_for_peers() {
    for (int i = 0; i < launch_.config.stages; ++i, cursor_.advance(launch_.config.stages)) {
      shared_header<Tile>().empty[cursor_.stage].wait(cursor_.lap ^ 1);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int weight_batch(Origin origin) const {
    return launch_.job.weight.batch_bytes != 0 ? origin.batch : 0;
  }

  [[nodiscard]] __device__ __forceinline__ int4 metadata_corner(Origin origin, int k_stage) const {
    return {origin.feature / metadata::band_rows % 2 * metadata::band_words, origin.feature / metadata::block_rows * 2,
            k_stage * Tile.depth * metadata_blocks_per_slice(launch_.job.weight.type), weight_batch(origin)};
  }

  /// Calls visit(first row in the tile, corner) for the boxes of values that this block fetches.
  template <class Visit>
  __device__ __forceinline__ void for_own_value_boxes(Origin origin, int k_stage, Visit visit) const {
    const int sharers = launch_.config.cluster_tokens;
    const int rows = value_boxes(Tile, sharers) == 1 ? Tile.features : Tile.features / 2;
#pragma unroll 1
    for (int row = place_.token * rows; row < Tile.features; row += sharers * rows) {
      visit(row, ptx::Corner{k_stage * Tile.depth * (slice_cols_ / 2), origin.feature + row, weight_batch(origin)});
    }
  }

  __device__ __forceinline__ void load_values(ptx::SharedAddress to, Origin origin, int k_stage,
                                              ptx::Barrier& full) const {
    const int sharers = (1 | 1 << launch_.config.cluster_features) << (place_.first_peer + place_.feature);
    for_own_value_boxes(origin, k_stage, [&](int row, ptx::Corner at) {
      fetch(to + row * Tile.depth * slice_value_bytes, launch_.values, at, full, weight_policy_,
            launch_.config.cluster_tokens > 1 ? sharers : 0);
    });
  }

  __device__ __forceinline__ void load_x(ptx::SharedAddress to, Origin origin, int k_stage, ptx::Barrier& full) const {
    const int sharers = launch_.config.cluster_features > 1 ? 3 << (place_.first_peer + 2 * place_.token) : 0;
    const int batch = launch_.job.x.batch_stride != 0 ? origin.batch : 0;
#pragma unroll
    for (int slice = 0; slice < Tile.depth; ++slice, to += Tile.tokens * slice_bytes) {
      const int k = (k_stage * Tile.depth + slice) * slice_cols_;
      if (Tile.can_transpose() && launch_.tokens_contiguous_in_x) {
        const int row = place_.feature * 32;
#pragma unroll 1
        for (int token = 0; token < Tile.tokens; token += 64) {
          fetch(to + (token + row) * slice_bytes, launch_.x, {origin.token + token, k + row, batch}, full, x_policy_,
                sharers);
        }
      } else {
        const int row = place_.feature * (Tile.tokens / 2);
        fetch(to + row * slice_bytes, launch_.x, {k, origin.token + row, batch}, full, x_policy_, sharers);
      }
    }
  }

  __device__ __forceinline__ static void fetch(ptx::SharedAddress to, const CUtensorMap& map, ptx::Corner at,
                                               ptx::Barrier& full, ptx::CachePolicy policy, int sharers) {
    if (sharers != 0) {
      ptx::multicast_box(to, map, at, full, policy, static_cast<std::uint16_t>(sharers));
    } else {
      ptx::load_box(to, map, at, full, policy);
    }
  }

  const HopperJob& launch_;
  ClusterPlace place_;
  int slice_cols_;
  ptx::CachePolicy weight_policy_, x_policy_ = ptx::evict_normally();
  Cursor cursor_;
};

}  // namespace spmul::cuda
