// The ring of stages between a Hopper kernel's producer and its consumers, and a block's place in its cluster.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/structured/epilogue/operands.cuh"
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

  template <HopperTile Tile>
  [[nodiscard]] __device__ __forceinline__ Origin origin(const HopperJob& launch, int step) const {
    const Origin first = launch.schedule.origin(step);
    return {first.batch, first.feature + feature * Tile.features, first.token + token * Tile.tokens};
  }
};

template <HopperTile Tile>
struct alignas(1024) SharedHeader {
  ptx::Barrier full[HopperTile::most_stages], empty[HopperTile::most_stages];
  ptx::Barrier terms_full, terms_empty;         ///< The wide kernel's.
  ptx::Barrier received[WarpGrid::most_warps];  ///< The narrow kernel's.
  Terms<Tile.features, Tile.tokens> terms;

  /// One thread calls this. A stage is free once every consumer warp that its loads reach has let go of it.
  __device__ __forceinline__ void init_ring(const HopperJob& launch) {
    static_assert(sizeof(SharedHeader) == Tile.header_bytes());
#pragma unroll 2
    for (int stage = 0; stage < launch.config.stages * Tile.handovers(); ++stage) {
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

/// A position in the ring.
template <HopperTile Tile>
class Cursor {
 public:
  /// The parity of the laps done.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t lap() const { return lap_; }

  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& full(int handover) const {
    return shared_header<Tile>().full[stage_ * Tile.handovers() + handover];
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& empty(int handover) const {
    return shared_header<Tile>().empty[stage_ * Tile.handovers() + handover];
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
      lap_ ^= 1;
    }
  }

 private:
  __device__ __forceinline__ static ptx::SharedAddress start() { return shared_header<Tile>().stages(); }

  int stage_ = 0, weight_buffer_ = 0;
  std::uint32_t lap_ = 0;
};

}  // namespace spmul::cuda
