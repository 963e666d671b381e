// How results leave the wide kernel, one chunk of 64 features by 32 tokens at a time.
//
// Each consumer warpgroup has a ring of store buffers, and a warp that serves it. That warp does all the work for TMA,
// whose instructions are slow to set up, so the warpgroup's own warps only fill buffers and never wait for each other:
//
//     store warp    offers a buffer, with any addend in it          stores it, and offers it again once it is read
//                                  \ received                      / filled
//     warpgroup                     takes the addend, writes its results
//
// A tile's first buffers are offered while it is being multiplied. TMA drops what lies outside the output.
#pragma once

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/sm90/pipeline.cuh"

namespace spmul::cuda {

/// A position in a warpgroup's ring.
template <HopperTile Tile>
class StoreRing {
 public:
  /// A line is at most 128 bytes, so 64 features of 4 bytes lie in two boxes of this size.
  static constexpr int box_bytes = most_chunk_tokens * slice_bytes;

  __device__ __forceinline__ StoreRing(const HopperJob& launch, int warpgroup)
      : launch_(launch), warpgroup_(warpgroup) {}

  /// One thread calls this.
  __device__ __forceinline__ static void init() {
    for (ptx::Barrier& barrier : shared_header<Tile>().received) barrier.init(1);
    for (ptx::Barrier& barrier : shared_header<Tile>().filled) barrier.init(4);
  }

  /// The warpgroup's corner of a tile.
  [[nodiscard]] __device__ __forceinline__ Origin corner_of(Origin tile) const {
    return tile.moved(Tile.consumers() > 1 ? warpgroup_ * wgmma_m : 0, 0);
  }

  [[nodiscard]] __device__ __forceinline__ int element_bytes() const {
    return Tile.has_general_epilogue() ? launch_.out_element_bytes : 2;
  }

  /// The rings share the memory that follows the stages.
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress buffer() const {
    return shared_header<Tile>().stages() + launch_.store_buffers_offset +
           (warpgroup_ * launch_.store_buffers + index_) * store_buffer_elements * element_bytes();
  }

  /// Where TMA's swizzle puts a byte of a line.
  [[nodiscard]] __device__ __forceinline__ unsigned swizzled(unsigned line, unsigned byte) const {
    const unsigned length = launch_.store_line_bytes, plain = line * length + byte % slice_bytes;
    return byte / slice_bytes * box_bytes + (plain ^ (plain >> 3 & (length - 16)));
  }

  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& received() const {
    return shared_header<Tile>().received[warpgroup_ * most_store_buffers + index_];
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& filled() const {
    return shared_header<Tile>().filled[warpgroup_ * most_store_buffers + index_];
  }
  /// The parity of the passes made over the buffers.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t phase() const { return phase_; }

  __device__ __forceinline__ void advance() {
    if (++index_ == launch_.store_buffers) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  const HopperJob& launch_;
  int warpgroup_, index_ = 0;
  std::uint32_t phase_ = 0;
};

template <HopperTile Tile>
class StoreWarp {
 public:
  __device__ __forceinline__ StoreWarp(const HopperJob& launch, int warpgroup)
      : launch_(launch), to_offer_(launch, warpgroup), to_store_(launch, warpgroup) {
    if (ptx::elect_one()) ptx::prefetch_map(launch.out);
    ptx::wait_for_previous_kernel();
  }

  /// Returns once every buffer has been read, since shared memory must outlive the stores.
  __device__ __forceinline__ void serve(Origin tile) {
    origin_ = to_store_.corner_of(tile);
    if (origin_.token >= origin_.token_end) return;
    Place offered{};
#pragma unroll 1
    for (int i = 0; i < launch_.store_buffers && exists(offered); ++i) offer(offered);
    if (has_addend()) prefetch_addends_from(offered);

    // Half of the buffers may be on their way out, and the rest on their way back.
    static_assert(most_store_buffers / 2 == 3);
    const int draining = launch_.store_buffers / 2;
    int stored = 0;
#pragma unroll 1
    for (Place place{}; exists(place); advance(place)) {
      store(place);
      if (++stored <= draining || !exists(offered)) continue;
      ptx::wait_for_store_reads<3>();
      ptx::wait_for_store_reads<2>(draining < 3);
      ptx::wait_for_store_reads<1>(draining < 2);
      offer(offered);
    }
    ptx::wait_for_store_reads<0>();
  }

 private:
  /// A chunk's corner, from the warpgroup's. Chunks come in the order in which WarpSums finishes them.
  struct Place {
    int feature, token;
  };
  static constexpr int row_step = Tile.warps().row_step();

  [[nodiscard]] __device__ __forceinline__ bool exists(Place place) const {
    return place.feature < (launch_.job.up_rows != 0 ? 1 : Tile.m_tiles()) * row_step;
  }

  __device__ __forceinline__ void advance(Place& place) const {
    place.token += most_chunk_tokens;
    if (place.token >= min(origin_.token_end - origin_.token, Tile.tokens)) place = {place.feature + row_step, 0};
  }

  [[nodiscard]] __device__ __forceinline__ bool has_addend() const { return launch_.job.adds != Job::Adds::nothing; }

  /// Calls visit(the box's offset in a buffer, its corner in the view).
  template <class Visit>
  __device__ __forceinline__ void for_each_box(const View& view, Place place, Visit visit) const {
    const bool along_tokens = launch_.job.tokens_contiguous_in_out;
    const Origin at = origin_.moved(place.feature, place.token);
    const ptx::Corner corner{along_tokens ? at.token : at.feature, along_tokens ? at.feature : at.token,
                             view.batch_stride != 0 ? at.batch : 0};
    visit(0, corner);
    if (to_store_.element_bytes() == 4 && !along_tokens)
      visit(StoreRing<Tile>::box_bytes, ptx::Corner{corner.inner + wgmma_m / 2, corner.outer, corner.batch});
  }

  __device__ __forceinline__ void offer(Place& place) {
    if (ptx::elect_one()) {
      to_offer_.received().arrive_expecting(has_addend() ? store_buffer_elements * to_offer_.element_bytes() : 0);
      if (has_addend()) {
        for_each_box(launch_.job.addend, place, [&](int offset, ptx::Corner corner) {
          ptx::load_box(to_offer_.buffer() + offset, launch_.addend, corner, to_offer_.received(),
                        ptx::evict_normally());
        });
      }
    }
    to_offer_.advance();
    advance(place);
  }

  __device__ __forceinline__ void prefetch_addends_from(Place place) const {
#pragma unroll 1
    for (; exists(place); advance(place)) {
      if (!ptx::elect_one()) continue;
      for_each_box(launch_.job.addend, place,
                   [&](int, ptx::Corner corner) { ptx::prefetch_box(launch_.addend, corner); });
    }
  }

  __device__ __forceinline__ void store(Place place) {
    to_store_.filled().wait(to_store_.phase());
    if (launch_.job.is_grouped() && origin_.token_end - origin_.token - place.token < most_chunk_tokens) {
      copy_last_tokens(origin_.moved(place.feature, place.token));
    } else if (ptx::elect_one()) {
      for_each_box(launch_.job.out, place, [&](int offset, ptx::Corner corner) {
        ptx::store_box(launch_.out, corner, to_store_.buffer() + offset);
      });
    }
    if (ptx::elect_one()) ptx::commit_stores();
    to_store_.advance();
  }

  /// TMA would write past a group's end, into the next one's tokens. So eight lanes copy each of these lines.
  __device__ __forceinline__ void copy_last_tokens(Origin first) const {
    const View& out = launch_.job.out;
    const int lane = ptx::lane_here(), size = to_store_.element_bytes();
    const int bytes = min(static_cast<int>(out.cols) - first.feature, wgmma_m) * size;
#pragma unroll 1
    for (int line = lane / 8; line < first.token_end - first.token; line += 4) {
      auto* to = static_cast<std::byte*>(out.data) + ((first.token + line) * out.row_stride + first.feature) * size;
#pragma unroll 1
      for (int byte = lane % 8 * 16; byte < bytes; byte += 128)
        *reinterpret_cast<uint4*>(to + byte) =
            ptx::load_shared_vector(to_store_.buffer() + to_store_.swizzled(line, byte));
    }
    __syncwarp();
  }

  const HopperJob& launch_;
  StoreRing<Tile> to_offer_, to_store_;
  Origin origin_{};
};

}  // namespace spmul::cuda
