// What a Hopper kernel's producer and consumers share: the block's place in its cluster, and the pipeline of stages.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/structured/epilogue/operands.cuh"
#include "cuda/structured/scheduler/scheduler.cuh"
#include "cuda/structured/sm90/job.hpp"

namespace spmul::cuda {

/// Ranks run along the features, then the tokens, then k. Blocks with the same share of k feed one another.
struct ClusterPlace {
  int feature, token, part;
  int first_peer;  ///< The lowest rank with this share of k.
  int cluster;     ///< Which of the grid's clusters this is.

  __device__ __forceinline__ explicit ClusterPlace(const HopperJob& launch) {
    // The sizes are powers of two.
    const int rank = ptx::rank_in_cluster(), tiles = launch.cluster_tiles();
    cluster = ptx::cluster_index();
    part = rank >> (__ffs(tiles) - 1);
    first_peer = part * tiles;
    feature = rank & (launch.config.cluster_features - 1);
    token = (rank - first_peer) >= launch.config.cluster_features ? 1 : 0;
  }

  /// This block's tile, in the step that starts at `first`.
  template <HopperTile Tile>
  [[nodiscard]] __device__ __forceinline__ Origin origin(const Job& job, Origin first) const {
    const int features = Tile.warps().can_gate() && job.up_rows != 0 ? Tile.features / 2 : Tile.features;
    return first.moved(feature * features, token * Tile.tokens);
  }
};

template <HopperTile Tile>
struct alignas(swizzle_period) SharedHeader {
  ptx::Barrier full[HopperTile::most_stages], empty[HopperTile::most_stages];
  /// Only the wide kernel uses these. Warpgroups that take turns have one each of the first two.
  ptx::Barrier turn[2], operands_full[2], operands_empty;
  /// The narrow kernel counts split-k's partial sums in the first. The wide one has both for each store buffer.
  ptx::Barrier received[2 * most_store_buffers], filled[2 * most_store_buffers];
  TileOperands<Tile.features, Tile.tokens> operands;

  /// One thread calls this. A stage is free once every consumer warp that its loads reach has released it.
  __device__ __forceinline__ void init_pipeline(const HopperJob& launch) {
    static_assert(sizeof(SharedHeader) == Tile.header_bytes());
#pragma unroll 2
    for (int stage = 0; stage < launch.config.stages * Tile.substages(); ++stage) {
      full[stage].init(1);
      empty[stage].init(4 * Tile.consumers() * launch.cluster_tiles());
    }
    ptx::fence_barrier_init();
  }

  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress stages() const { return ptx::shared_address(this + 1); }
};

/// A kernel with no static shared memory gets its dynamic memory at a multiple of 1024 bytes, as the swizzle needs.
template <HopperTile Tile>
__device__ __forceinline__ SharedHeader<Tile>& shared_header() {
  extern __shared__ __align__(1024) std::byte hopper_shared[];
  return *reinterpret_cast<SharedHeader<Tile>*>(hopper_shared);
}

/// A thread's position in the pipeline.
template <HopperTile Tile>
class PipelineState {
 public:
  /// The parity of the passes made over the stages.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t phase() const { return phase_; }

  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& full(int substage) const {
    return shared_header<Tile>().full[stage_ * Tile.substages() + substage];
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& empty(int substage) const {
    return shared_header<Tile>().empty[stage_ * Tile.substages() + substage];
  }

  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress x() const { return start() + stage_ * Tile.x_bytes(); }
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress weight(const HopperJob& launch) const {
    return start() + launch.config.stages * Tile.x_bytes() +
           (Tile.has_spare_weight() ? weight_buffer_ : stage_) * launch.weight_pitch;
  }

  __device__ __forceinline__ void advance(int stages) {
    if (++weight_buffer_ == Tile.weight_buffers(stages)) weight_buffer_ = 0;
    if (++stage_ == stages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  /// Passes over `count` stages that are another warpgroup's.
  __device__ __forceinline__ void skip(unsigned count, unsigned stages) {
    static_assert(!Tile.has_spare_weight());
    phase_ ^= (stage_ + count) / stages % 2;
    stage_ = static_cast<int>((stage_ + count) % stages);
  }

  /// A consumer warp calls this, to tell every producer that writes to this block's stage.
  __device__ __forceinline__ void release(const HopperJob& launch, int first_peer, int substage) const {
    if (const int lane = threadIdx.x % 32; lane < launch.cluster_tiles())
      empty(substage).arrive_in_block(first_peer + lane);
  }

  __device__ __forceinline__ void release_and_advance(const HopperJob& launch, int first_peer, int substage = 0) {
    release(launch, first_peer, substage);
    if (substage == Tile.substages() - 1) advance(launch.config.stages);
  }

 private:
  __device__ __forceinline__ static ptx::SharedAddress start() { return shared_header<Tile>().stages(); }

  int stage_ = 0, weight_buffer_ = 0;
  std::uint32_t phase_ = 0;
};

/// A consumer warp's sums, as WarpSums takes them. Those of m-tile m start at register m * Tile.tokens / 2.
template <HopperTile Tile>
struct Accumulators {
  static constexpr int rows = Tile.m_tiles(), row_step = Tile.warps().row_step(), tokens = Tile.tokens;

  template <int First, int Count>
  __device__ __forceinline__ void read(std::uint32_t (&bits)[Count]) const {
    ptx::read_accumulators<First>(bits, std::make_integer_sequence<int, Count>{});
  }
  template <int First, int Count>
  __device__ __forceinline__ void write(const std::uint32_t (&bits)[Count]) {
    ptx::write_accumulators<First>(bits, std::make_integer_sequence<int, Count>{});
  }
};

// Each format's file defines these two. WeightBoxes makes the weight's tensor maps, and steps along k for the producer
// with prefetch(), load() and advance(). Consumer::multiply(stages) leaves the sums over the next stages, of which
// there is at least one, in the accumulators. The weight is wgmma's A, and the tokens are its N.
template <HopperTile Tile, class Format = FormatOf<Tile>>
class WeightBoxes;
template <HopperTile Tile, class Format = FormatOf<Tile>>
class Consumer;

}  // namespace spmul::cuda
