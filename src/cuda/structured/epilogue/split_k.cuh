// How warps that shared a tile's k add up, in one block or across a cluster, with no workspace and no atomic.
//
// Each warp's patch of the tile has one owner. The others with that patch send it their accumulators as they are, each
// as one letter, and are done. That takes one trip between multiprocessors, where signalling and fetching take three.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/structured/epilogue/accumulators.cuh"

namespace spmul::cuda {

/// A block's place among those that share its tile, whose ranks in the cluster are `rank_step` apart.
struct Part {
  int index, rank_step;
};

template <WarpGrid Warps>
class Exchange {
  static constexpr int fragment_bytes = 32 * sizeof(uint4), letter_bytes = Warps.sum_bytes();

 public:
  /// One warp calls this, and the cluster then meets. There is a barrier for each patch that a block can own.
  __device__ __forceinline__ static void init(const Split& split, ptx::Barrier* barriers) {
    if constexpr (ptx::has_clusters) {
      if (split.parts == 1 || !ptx::elect_one()) return;
#pragma unroll 1
      for (int patch = 0; patch < split.owned_rows * Warps.along_tokens; ++patch) barriers[patch].init(1);
      ptx::fence_barrier_init();
    }
  }

  __device__ __forceinline__ Exchange(const Split& split, Part part, int warp, ptx::SharedAddress inbox,
                                      ptx::Barrier* barriers)
      : crosses_blocks_(ptx::has_clusters && split.parts > 1), letters_(split.parts * Warps.along_k - 1) {
    const int row = Warps.row_of(warp), owner = split.owners[row];
    const int patch = (row - owner * split.owned_rows) * Warps.along_tokens + Warps.column_of(warp);
    const int from = part.index * Warps.along_k + Warps.share_of(warp), to = owner * Warps.along_k;
    is_owner_ = from == to;
    received_ = barriers + patch;
    letter_ = inbox + (patch * letters_ + (is_owner_ ? 0 : from - (from > to ? 1 : 0))) * letter_bytes +
              threadIdx.x % 32 * sizeof(uint4);
    if constexpr (ptx::has_clusters) {
      if (crosses_blocks_ && !is_owner_) {
        const int rank = ptx::rank_in_cluster() + (owner - part.index) * part.rank_step;
        letter_ = ptx::in_block(rank, letter_);
        owners_barrier_ = ptx::in_block(rank, received_->address());
      } else if (crosses_blocks_ && ptx::elect_one()) {
        received_->arrive_expecting(letters_ * letter_bytes);
      }
    }
    ptx::settle(letter_);
  }

  [[nodiscard]] __device__ __forceinline__ bool is_owner() const { return is_owner_; }

  /// The inboxes are free: what was read there is in registers, so a meeting that orders no memory shows that.
  /// Afterwards an owner has the whole sums, added in a fixed order.
  template <class Registers>
  __device__ __forceinline__ void add_up(WarpSums<Registers> sums, bool are_integers) const {
    if (letters_ == 0) return;
    if constexpr (ptx::has_clusters) {
      if (crosses_blocks_) {
        if (!is_owner_) return send(sums, [&](auto to, uint4 words) { ptx::send_vector(to, words, owners_barrier_); });
        received_->wait_across_cluster(0);
      }
    }
    if (Warps.along_k > 1 && !crosses_blocks_) {
      if (!is_owner_) send(sums, [](auto to, uint4 words) { ptx::store_shared_vector(to, words); });
      __syncthreads();
      if (!is_owner_) return;
    }
    are_integers ? add_letters<std::uint32_t>(sums) : add_letters<float>(sums);
  }

 private:
  template <class Registers, class Store>
  __device__ __forceinline__ void send(WarpSums<Registers> sums, Store store) const {
    ptx::SharedAddress to = letter_;
    sums.for_each_fragment([&](uint4 words) {
      store(to, words);
      to += fragment_bytes;
    });
  }

  template <class Number, class Registers>
  __device__ __forceinline__ void add_letters(WarpSums<Registers> sums) const {
    ptx::SharedAddress letter = letter_;
    int left = letters_;
#pragma unroll 1
    do {
      sums.template add<Number>(
          [&](int fragment) { return ptx::load_shared_vector(letter + fragment * fragment_bytes); });
      letter += letter_bytes;
    } while (--left > 0);
  }

  bool crosses_blocks_, is_owner_;
  int letters_;  ///< That an owner receives.
  ptx::Barrier* received_;
  ptx::SharedAddress letter_;  ///< This lane's place in the first that it receives, or in the one that it sends.
  ptx::SharedAddress owners_barrier_ = 0;
};

}  // namespace spmul::cuda
