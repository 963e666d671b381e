// The one thread of a Hopper kernel that fills the pipeline.
//
// A lone thread takes some ten cycles an instruction, and a stage may last only a few hundred. So everything that does
// not change along k is worked out before the loop.
#pragma once

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/sm90/quantized.cuh"
#include "cuda/structured/sm90/two_four.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class Producer {
 public:
  __device__ __forceinline__ Producer(const HopperJob& launch, ClusterPlace place) : launch_(launch), place_(place) {}

  /// Starts the weight on its way into L2, which is safe before the previous kernel has ended. TMA works in order, so
  /// more than memory can deliver between the two kernels would hold up this one's x. That is two stages, or one of a
  /// short k.
  __device__ __forceinline__ void prefetch(Origin origin, int first, int end) const {
    Corners at(launch_, place_, origin, first);
#pragma unroll 1
    for (int count = end - first < 8 ? 1 : 2; count > 0; --count, at.advance()) at.weight.prefetch(launch_.weight);
    if (const CUtensorMap* map = x_map(origin); map != nullptr) ptx::prefetch_map(*map);
  }

  /// Loads a tile's stages from `first` to `end`. It waits for the previous kernel as late as it can.
  __device__ __forceinline__ void load(Origin origin, int first, int end) {
    const Corners at(launch_, place_, origin, first);
    const bool shares_values = Tile.value_bytes() > 0 && launch_.config.cluster_tokens > 1;
    const int count = end - first;
    if (launch_.config.cluster_features > 1) {
      shares_values ? load<true, true>(origin, at, count) : load<false, true>(origin, at, count);
    } else {
      shares_values ? load<true, false>(origin, at, count) : load<false, false>(origin, at, count);
    }
  }

  /// A block must outlive the arrivals that its peers send to its barriers.
  __device__ __forceinline__ void wait_for_peers() {
    for (int i = 0; i < launch_.config.stages; ++i, pipeline_.advance(launch_.config.stages)) {
      for (int substage = 0; substage < Tile.substages(); ++substage) {
        pipeline_.empty(substage).wait(pipeline_.phase() ^ 1);
      }
    }
  }

 private:
  /// The next kernel may start when this many stages are left to load. Its blocks then prefetch just as this one's last
  /// loads leave memory idle. After the wide kernel they must wait for its shared memory anyway.
  static constexpr int stages_before_next_kernel = 3;

  /// Where this block's boxes for a stage start. Blocks that share an operand divide its rows.
  struct Corners {
    int slice_cols;
    WeightBoxes<Tile> weight;
    ptx::Corner x;

    __device__ __forceinline__ Corners(const HopperJob& launch, ClusterPlace place, Origin origin, int k_stage)
        : slice_cols(slice_bytes >> size_of(launch.job.weight.type) / 2),  // A shift divides by 1, 2 or 4.
          weight(launch.job, place, origin.feature, launch.job.weight.batch_bytes != 0 ? origin.batch : 0, k_stage,
                 slice_cols),
          x{k_stage * Tile.depth * slice_cols, origin.token, launch.job.x.batch_stride != 0 ? origin.batch : 0} {}

    __device__ __forceinline__ void advance() {
      weight.advance();
      x.inner += Tile.depth * slice_cols;
    }
  };

  /// How many quarters of a tile's x precede this block's share.
  [[nodiscard]] __device__ __forceinline__ int x_quarter() const {
    return 4 * place_.feature >> launch_.config.cluster_features / 2;
  }

  /// The map for this block's share of a tile's x, or null if that share lies beyond the tokens.
  [[nodiscard]] __device__ __forceinline__ const CUtensorMap* x_map(Origin origin) const {
    const int left = origin.token_end - origin.token - x_quarter() * (Tile.tokens / 4);
    if (launch_.tokens_contiguous_in_x || left >= Tile.tokens >> launch_.config.cluster_features / 2) return &launch_.x;
    if (left <= 0) return nullptr;
    return launch_.job.is_grouped() ? &launch_.x : &launch_.last_x;
  }

  /// The tokens that all the shares bring. No map fits the end of a group, so its last share is fetched whole.
  [[nodiscard]] __device__ __forceinline__ int fetched_tokens(Origin origin) const {
    if (launch_.tokens_contiguous_in_x) return Tile.tokens;
    const int tokens = min(max(origin.token_end - origin.token, 0), Tile.tokens);
    if (!launch_.job.is_grouped()) return tokens;
    const int share_quarters = 4 >> launch_.config.cluster_features / 2;
    return ((ceil_div(tokens, Tile.tokens / 4) + share_quarters - 1) & -share_quarters) * (Tile.tokens / 4);
  }

  template <bool SharesValues, bool SharesX>
  __device__ __forceinline__ void load(Origin origin, Corners at, int count) {
    const int across = launch_.config.cluster_features, quarter = x_quarter();
    const CUtensorMap* map = x_map(origin);
    const int x_bytes = fetched_tokens(origin) * Tile.depth / Tile.substages() * slice_bytes;
    // These are masks of the ranks that a multicast reaches.
    const int value_sharers = (1 | 1 << across) << (place_.first_peer + place_.feature);
    const int x_sharers = ((1 << across) - 1) << (place_.first_peer + across * place_.token);
    // A streamed weight should not push x and the output out of L2.
    const ptx::CachePolicy x_policy = ptx::evict_normally();
    const ptx::CachePolicy weight_policy = launch_.weight_is_streamed ? ptx::evict_first() : x_policy;

    const auto load_weight = [&](ptx::SharedAddress to, ptx::Barrier& full) {
      at.weight.template load<SharesValues>(to, launch_.weight, full, weight_policy, value_sharers);
    };
    const auto load_x = [&](ptx::SharedAddress stage, int first, int end, ptx::Barrier& full) {
      if (Tile.can_transpose() && launch_.tokens_contiguous_in_x) {
        constexpr int slabs = std::max(Tile.tokens / slab_tokens, 1);
#pragma unroll 1
        for (int slab = first * slabs, row = quarter * (slab_tokens / 4); slab < end * slabs; ++slab) {
          const ptx::Corner corner{at.x.outer + slab % slabs * slab_tokens,
                                   at.x.inner + slab / slabs * slab_tokens + row, at.x.batch};
          ptx::fetch_box<SharesX>(stage + (slab_tokens * slab + row) * slice_bytes, launch_.x, corner, full, x_policy,
                                  x_sharers);
        }
      } else if (map != nullptr) {
#pragma unroll
        for (int slice = first, row = quarter * (Tile.tokens / 4); slice < end; ++slice) {
          const ptx::Corner corner{at.x.inner + slice * at.slice_cols, at.x.outer + row, at.x.batch};
          ptx::fetch_box<SharesX>(stage + (slice * Tile.tokens + row) * slice_bytes, *map, corner, full, x_policy,
                                  x_sharers);
        }
      }
    };

    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (; count > 0; --count, at.advance(), pipeline_.advance(launch_.config.stages)) {
      if (count <= stages_before_next_kernel) ptx::let_next_kernel_start();
      constexpr bool waits_for_weight = Tile.substages() > 1 && !Tile.has_spare_weight();
      pipeline_.empty(0).wait(pipeline_.phase() ^ 1);
      pipeline_.full(0).arrive_expecting(launch_.weight_bytes + x_bytes);
      if constexpr (!waits_for_weight) load_weight(pipeline_.weight(launch_), pipeline_.full(0));
      load_x(pipeline_.x(), 0, Tile.depth / Tile.substages(), pipeline_.full(0));
      if constexpr (Tile.substages() > 1) {
        pipeline_.empty(1).wait(pipeline_.phase() ^ 1);
        if constexpr (waits_for_weight) load_weight(pipeline_.weight(launch_), pipeline_.full(0));
        pipeline_.full(1).arrive_expecting(x_bytes);
        load_x(pipeline_.x(), 1, 2, pipeline_.full(1));
      }
    }
  }

  const HopperJob& launch_;
  ClusterPlace place_;
  PipelineState<Tile> pipeline_;
};

}  // namespace spmul::cuda
