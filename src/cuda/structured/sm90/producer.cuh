// The one thread of a Hopper kernel that fills the ring.
//
// A lone thread takes some ten cycles an instruction, and a stage may last only a few hundred. So everything that does
// not change along k is worked out before the loop.
#pragma once

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/structured/sm90/pipeline.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class Producer {
 public:
  __device__ __forceinline__ Producer(const HopperJob& launch, ClusterPlace place) : launch_(launch), place_(place) {}

  /// Starts the weight on its way into L2, which is safe before the previous kernel has ended. TMA works in order, so
  /// more than memory can deliver between the two kernels would hold up this one's x.
  __device__ __forceinline__ void prefetch(Origin origin, int first, int end) const {
    Corners at(launch_, place_, origin, first);
#pragma unroll 1
    for (int count = end - first < 8 ? 1 : 2; count > 0; --count, at.advance()) {
      if constexpr (!Tile.is_quantized) ptx::prefetch_box(launch_.values, at.values);
      ptx::prefetch_box(launch_.metadata, at.metadata);
    }
    if (const CUtensorMap* map = x_map(origin.token); map != nullptr) ptx::prefetch_map(*map);
  }

  /// Waits for the previous kernel, as late as it can.
  __device__ __forceinline__ void load(Origin origin, int first, int end) {
    const Corners at(launch_, place_, origin, first);
    const bool shares_values = !Tile.is_quantized && launch_.config.cluster_tokens > 1;
    if (launch_.config.cluster_features > 1) {
      shares_values ? load<true, true>(at, end - first) : load<false, true>(at, end - first);
    } else {
      shares_values ? load<true, false>(at, end - first) : load<false, false>(at, end - first);
    }
  }

  /// A block must outlive the arrivals that its peers send to its barriers.
  __device__ __forceinline__ void wait_for_peers() {
    for (int i = 0; i < launch_.config.stages; ++i, cursor_.advance(launch_.config.stages)) {
      for (int handover = 0; handover < Tile.handovers(); ++handover) {
        cursor_.empty(handover).wait(cursor_.lap() ^ 1);
      }
    }
  }

 private:
  /// The next kernel's blocks then start, and prefetch, just as this one's last loads leave memory idle. In the wide
  /// kernel they must wait for its shared memory anyway.
  static constexpr int stages_before_next_kernel = 3;

  /// Where this block's boxes for a stage start. Blocks that share an operand divide its rows.
  struct Corners {
    ptx::Corner values, x;
    int4 metadata;
    int slice_cols, metadata_step;

    __device__ __forceinline__ Corners(const HopperJob& launch, ClusterPlace place, Origin origin, int k_stage) {
      const PackedView& weight = launch.job.weight;
      const int batch = weight.batch_bytes != 0 ? origin.batch : 0;
      slice_cols = slice_bytes >> size_of(weight.type) / 2;
      const int k = k_stage * Tile.depth * slice_cols;
      values = {k / 2, origin.feature + place.token * (Tile.features / 2), batch};
      if constexpr (Tile.is_quantized) {
        metadata_step = record_lines(Tile, weight);
        metadata = {0, k_stage * metadata_step, origin.feature / RecordLayout::rows, batch};
      } else {
        metadata_step = Tile.depth * metadata_blocks_per_slice(weight.type);
        metadata = {origin.feature / metadata::band_rows % 2 * metadata::band_words,
                    origin.feature / metadata::block_rows * 2, k_stage * metadata_step, batch};
      }
      x = {k, origin.token, launch.job.x.batch_stride != 0 ? origin.batch : 0};
    }

    __device__ __forceinline__ void advance() {
      values.inner += Tile.depth * slice_cols / 2;
      (Tile.is_quantized ? metadata.y : metadata.z) += metadata_step;
      x.inner += Tile.depth * slice_cols;
    }
  };

  /// How many quarters of a tile's x precede this block's share.
  [[nodiscard]] __device__ __forceinline__ int x_quarter() const {
    return 4 * place_.feature >> launch_.config.cluster_features / 2;
  }

  /// For this block's share of a tile's x. Null if that lies beyond the tokens.
  [[nodiscard]] __device__ __forceinline__ const CUtensorMap* x_map(int first_token) const {
    const int left = static_cast<int>(launch_.job.tokens()) - first_token - x_quarter() * (Tile.tokens / 4);
    if (launch_.tokens_contiguous_in_x || left >= Tile.tokens >> launch_.config.cluster_features / 2) return &launch_.x;
    return left > 0 ? &launch_.last_x : nullptr;
  }

  template <bool SharesValues, bool SharesX>
  __device__ __forceinline__ void load(Corners at, int count) {
    constexpr int half_value_bytes = Tile.value_bytes() / 2;
    const int across = launch_.config.cluster_features, quarter = x_quarter();
    const CUtensorMap* map = x_map(at.x.outer);
    const int tokens = launch_.tokens_contiguous_in_x
                           ? Tile.tokens
                           : min(max(static_cast<int>(launch_.job.tokens()) - at.x.outer, 0), Tile.tokens);
    const int x_bytes = tokens * Tile.depth / Tile.handovers() * slice_bytes;
    [[maybe_unused]] const int value_sharers = (1 | 1 << across) << (place_.first_peer + place_.feature);
    const int x_sharers = ((1 << across) - 1) << (place_.first_peer + across * place_.token);
    // A streamed weight should not push x and the output out of L2.
    const ptx::CachePolicy x_policy = ptx::evict_normally();
    const ptx::CachePolicy weight_policy = launch_.weight_is_streamed ? ptx::evict_first() : x_policy;

    const auto load_weight = [&](ptx::SharedAddress values, ptx::Barrier& full) {
      if constexpr (!Tile.is_quantized) {
        fetch<SharesValues>(values + place_.token * half_value_bytes, launch_.values, at.values, full, weight_policy,
                            value_sharers);
      }
      if constexpr (!SharesValues && value_boxes(Tile, 1) == 2) {
        const ptx::Corner second{at.values.inner, at.values.outer + Tile.features / 2, at.values.batch};
        ptx::load_box(values + half_value_bytes, launch_.values, second, full, weight_policy);
      }
      ptx::load_box(values + Tile.value_bytes(), launch_.metadata, at.metadata, full, weight_policy);
    };
    const auto load_x = [&](ptx::SharedAddress stage, int first, int end, ptx::Barrier& full) {
      if (Tile.can_transpose() && launch_.tokens_contiguous_in_x) {
        constexpr int slabs = std::max(Tile.tokens / 64, 1);
#pragma unroll 1
        for (int slab = first * slabs, row = quarter * 16; slab < end * slabs; ++slab) {
          const ptx::Corner corner{at.x.outer + slab % slabs * 64, at.x.inner + slab / slabs * 64 + row, at.x.batch};
          fetch<SharesX>(stage + (64 * slab + row) * slice_bytes, launch_.x, corner, full, x_policy, x_sharers);
        }
      } else if (map != nullptr) {
#pragma unroll
        for (int slice = first, row = quarter * (Tile.tokens / 4); slice < end; ++slice) {
          const ptx::Corner corner{at.x.inner + slice * at.slice_cols, at.x.outer + row, at.x.batch};
          fetch<SharesX>(stage + (slice * Tile.tokens + row) * slice_bytes, *map, corner, full, x_policy, x_sharers);
        }
      }
    };

    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (; count > 0; --count, at.advance(), cursor_.advance(launch_.config.stages)) {
      if (count <= stages_before_next_kernel) ptx::let_next_kernel_start();
      constexpr bool waits_for_weight = Tile.handovers() > 1 && !Tile.has_spare_weight();
      cursor_.empty(0).wait(cursor_.lap() ^ 1);
      cursor_.full(0).arrive_expecting(launch_.weight_bytes + x_bytes);
      if constexpr (!waits_for_weight) load_weight(cursor_.weight(launch_), cursor_.full(0));
      load_x(cursor_.x(), 0, Tile.depth / Tile.handovers(), cursor_.full(0));
      if constexpr (Tile.handovers() > 1) {
        cursor_.empty(1).wait(cursor_.lap() ^ 1);
        if constexpr (waits_for_weight) load_weight(cursor_.weight(launch_), cursor_.full(0));
        cursor_.full(1).arrive_expecting(x_bytes);
        load_x(cursor_.x(), 1, 2, cursor_.full(1));
      }
    }
  }

  template <bool IsShared>
  __device__ __forceinline__ static void fetch(ptx::SharedAddress to, const CUtensorMap& map, ptx::Corner at,
                                               ptx::Barrier& full, ptx::CachePolicy policy, int sharers) {
    if constexpr (IsShared) {
      ptx::multicast_box(to, map, at, full, policy, static_cast<std::uint16_t>(sharers));
    } else {
      ptx::load_box(to, map, at, full, policy);
    }
  }

  const HopperJob& launch_;
  ClusterPlace place_;
  Cursor<Tile> cursor_;
};

}  // namespace spmul::cuda
