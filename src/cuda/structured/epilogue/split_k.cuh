// Split-k's reduction, within a block or across a cluster, with no workspace and no atomic.
//
// Of the warps that summed parts of one warp tile, one is its owner. The others write their partial sums straight into
// the split-k buffer in the owner's shared memory, and are done. That takes one trip between multiprocessors, where
// signalling and fetching would take three.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/structured/epilogue/accumulators.cuh"

namespace spmul::cuda {

template <WarpGrid Warps>
class SplitKReduction {
  static constexpr int fragment_bytes = 32 * sizeof(uint4), partial_bytes = Warps.sum_bytes();

 public:
  /// One warp calls this before a cluster barrier. There is an mbarrier for each warp tile that a block can own.
  __device__ __forceinline__ static void init(const SplitK& split, ptx::Barrier* barriers) {
    if constexpr (ptx::has_clusters) {
      if (split.parts == 1 || !ptx::elect_one()) return;
#pragma unroll 1
      for (int owned = 0; owned < split.owned_rows * Warps.along_tokens; ++owned) barriers[owned].init(1);
      ptx::fence_barrier_init();
    }
  }

  /// `part` is this block's part of k. The blocks that share its tile are `rank_step` apart in the cluster.
  __device__ __forceinline__ SplitKReduction(const SplitK& split, int part, int rank_step, int warp,
                                             ptx::SharedAddress buffer, ptx::Barrier* barriers)
      : crosses_blocks_(ptx::has_clusters && split.parts > 1), partials_(split.parts * Warps.along_k - 1) {
    const int row = Warps.row_of(warp), owner = split.owners[row];
    const int owned = (row - owner * split.owned_rows) * Warps.along_tokens + Warps.column_of(warp);
    const int from = part * Warps.along_k + Warps.share_of(warp), to = owner * Warps.along_k;
    is_owner_ = from == to;
    received_ = barriers + owned;
    partial_ = buffer + (owned * partials_ + (is_owner_ ? 0 : from - (from > to ? 1 : 0))) * partial_bytes +
               threadIdx.x % 32 * sizeof(uint4);
    if constexpr (ptx::has_clusters) {
      if (crosses_blocks_ && !is_owner_) {
        const int rank = ptx::rank_in_cluster() + (owner - part) * rank_step;
        partial_ = ptx::in_block(rank, partial_);
        owners_barrier_ = ptx::in_block(rank, received_->address());
      } else if (crosses_blocks_ && ptx::elect_one()) {
        received_->arrive_expecting(partials_ * partial_bytes);
      }
    }
    ptx::materialize(partial_);
  }

  [[nodiscard]] __device__ __forceinline__ bool is_owner() const { return is_owner_; }

  /// Leaves an owner with the whole sums, added in a fixed order. Every split-k buffer must be free. A relaxed barrier
  /// is enough to know that, since whatever was read from there is in registers by then.
  template <class Registers>
  __device__ __forceinline__ void add_up(WarpSums<Registers> sums, bool are_integers) const {
    if (partials_ == 0) return;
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
    are_integers ? add_partials<std::uint32_t>(sums) : add_partials<float>(sums);
  }

 private:
  template <class Registers, class Store>
  __device__ __forceinline__ void send(WarpSums<Registers> sums, Store store) const {
    ptx::SharedAddress to = partial_;
    sums.for_each_fragment([&](uint4 words) {
      store(to, words);
      to += fragment_bytes;
    });
  }

  template <class Number, class Registers>
  __device__ __forceinline__ void add_partials(WarpSums<Registers> sums) const {
    ptx::SharedAddress partial = partial_;
    int left = partials_;
#pragma unroll 1
    do {
      sums.template add<Number>(
          [&](int fragment) { return ptx::load_shared_vector(partial + fragment * fragment_bytes); });
      partial += partial_bytes;
    } while (--left > 0);
  }

  bool crosses_blocks_, is_owner_;
  int partials_;  ///< How many an owner receives.
  ptx::Barrier* received_;
  ptx::SharedAddress partial_;  ///< This lane's place in the partial sums that it sends, or the first it receives.
  ptx::SharedAddress owners_barrier_ = 0;
};

}  // namespace spmul::cuda
