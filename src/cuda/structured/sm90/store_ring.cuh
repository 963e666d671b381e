// How results leave the wide kernel, one chunk of 64 features by 32 tokens at a time.
//
// Each consumer warpgroup has a ring of store buffers, and a warp that serves it. That warp does all the work for TMA,
// whose instructions are slow to set up, and alone knows where the tile lies. So the warpgroup's own warps only fill
// buffers, and never wait for each other:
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
      : launch_(launch), warpgroup_(warpgroup) {
    // Unless they come from a shuffle, ptxas works these out at each use, from a slow special register.
    SharedHeader<Tile>& shared = shared_header<Tile>();
    first_barrier_ = __shfl_sync(~0U, shared.received[warpgroup * most_store_buffers].address(), 0);
    first_buffer_ = __shfl_sync(
        ~0U, shared.stages() + launch.store_buffers_offset + warpgroup * launch.store_buffers * buffer_bytes(), 0);
  }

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

  [[nodiscard]] __device__ __forceinline__ int buffer_bytes() const { return store_buffer_elements * element_bytes(); }
  [[nodiscard]] __device__ __forceinline__ int index() const { return index_; }
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress first_buffer() const { return first_buffer_; }
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress buffer() const {
    return first_buffer_ + index_ * buffer_bytes();
  }

  /// Where TMA's swizzle puts a byte of a line.
  [[nodiscard]] __device__ __forceinline__ unsigned swizzled(unsigned line, unsigned byte) const {
    const unsigned length = launch_.store_line_bytes, plain = line * length + byte % slice_bytes;
    return byte / slice_bytes * box_bytes + (plain ^ (plain >> 3 & (length - 16)));
  }

  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& received() const { return barrier(0); }
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& filled() const { return barrier(2 * most_store_buffers); }
  /// The parity of the passes made over the buffers.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t phase() const { return phase_; }

  __device__ __forceinline__ void advance() {
    if (++index_ == launch_.store_buffers) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& barrier(int after_received) const {
    return *static_cast<ptx::Barrier*>(
        __cvta_shared_to_generic(first_barrier_ + (index_ + after_received) * unsigned{sizeof(ptx::Barrier)}));
  }

  const HopperJob& launch_;
  int warpgroup_;
  ptx::SharedAddress first_barrier_, first_buffer_;
  int index_ = 0;
  std::uint32_t phase_ = 0;
};

/// A lone warp takes some ten cycles an instruction, so what can be is worked out for the whole tile.
template <HopperTile Tile, bool HasAddend>
class StoreWarp {
  static constexpr int row_chunks = Tile.tokens / most_chunk_tokens;

 public:
  __device__ __forceinline__ StoreWarp(const HopperJob& launch, int warpgroup)
      : launch_(launch), ring_(launch, warpgroup) {
    if (ptx::elect_one()) ptx::prefetch_map(launch.out);
    ptx::wait_for_previous_kernel();
  }

  /// Returns once every buffer has been read, since shared memory must outlive the stores.
  __device__ __forceinline__ void serve(Origin tile) {
    const Job& job = launch_.job;
    const Origin origin = ring_.corner_of(tile);
    const int chunks = job.up_rows != 0 ? row_chunks : Tile.m_tiles() * row_chunks;
    Cursor out(job.out, origin), addend(job.addend, origin);
    StoreRing<Tile> to_offer = ring_;
    int offers = chunks;
#pragma unroll 1
    for (int i = 0; i < launch_.store_buffers && offers > 0; ++i, --offers) offer(to_offer, addend);
    if constexpr (HasAddend) prefetch(addend, offers);

    // A plain product's loop is apart from a grouped one's, so that it has no branch around its store.
    const auto store_chunks = [&](auto store) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk, out.advance(), ring_.advance()) {
        ring_.filled().wait(ring_.phase());
        ptx::fence_for_tma();
        store();
        ptx::commit_stores();
        if (chunk == 0 || chunk > offers) continue;
        ptx::wait_for_store_reads<1>();
        offer(to_offer, addend);
      }
      ptx::wait_for_store_reads<0>();
    };
    const auto store_by_tma = [&] {
      if (!ptx::elect_one()) return;
      for_each_box(out, [&](int offset, ptx::Corner at) { ptx::store_box(launch_.out, at, ring_.buffer() + offset); });
    };
    if (!job.is_grouped()) return store_chunks(store_by_tma);
    // TMA would write past a group's end, into the next one's tokens.
    store_chunks([&] {
      const int tokens = origin.token_end - out.token;
      tokens >= most_chunk_tokens ? store_by_tma() : copy_last_tokens(out, tokens);
    });
  }

 private:
  /// A chunk's corner in a view. Chunks come in the order in which WarpSums finishes them.
  struct Cursor {
    int feature, token, batch, token_end;

    __device__ __forceinline__ Cursor(const View& view, Origin origin)
        : feature(origin.feature),
          token(origin.token),
          batch(view.batch_stride != 0 ? origin.batch : 0),
          token_end(token + Tile.tokens) {}

    __device__ __forceinline__ void advance() {
      if ((token += most_chunk_tokens) != token_end) return;
      token -= Tile.tokens;
      feature += Tile.warps().row_step();
    }
  };

  /// Calls visit(a box's offset in the buffer, its corner).
  template <class Visit>
  __device__ __forceinline__ void for_each_box(Cursor at, Visit visit) const {
    const bool along_tokens = launch_.job.tokens_contiguous_in_out;
    visit(0, ptx::Corner{along_tokens ? at.token : at.feature, along_tokens ? at.feature : at.token, at.batch});
    if (ring_.element_bytes() == 4 && !along_tokens)
      visit(StoreRing<Tile>::box_bytes, ptx::Corner{at.feature + wgmma_m / 2, at.token, at.batch});
  }

  /// Each lane copies one token of the chunk in which a group ends.
  __device__ __forceinline__ void copy_last_tokens(Cursor at, int tokens) const {
    const View& out = launch_.job.out;
    const int line = ptx::lane_here(), size = ring_.element_bytes();
    const int bytes = line < tokens ? min(static_cast<int>(out.cols) - at.feature, wgmma_m) * size : 0;
    auto* to = static_cast<std::byte*>(out.data) + ((at.token + line) * out.row_stride + at.feature) * size;
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 16)
      *reinterpret_cast<uint4*>(to + byte) = ptx::load_shared_vector(ring_.buffer() + ring_.swizzled(line, byte));
    __syncwarp();
  }

  __device__ __forceinline__ void offer(StoreRing<Tile>& ring, Cursor& addend) const {
    if (ptx::elect_one()) {
      ring.received().arrive_expecting(HasAddend ? ring.buffer_bytes() : 0);
      if constexpr (HasAddend) {
        for_each_box(addend, [&](int offset, ptx::Corner at) {
          ptx::load_box(ring.buffer() + offset, launch_.addend, at, ring.received(), ptx::evict_normally());
        });
      }
    }
    addend.advance();
    ring.advance();
  }

  __device__ __forceinline__ void prefetch(Cursor addend, int count) const {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (; count > 0; --count, addend.advance())
      for_each_box(addend, [&](int, ptx::Corner at) { ptx::prefetch_box(launch_.addend, at); });
  }

  const HopperJob& launch_;
  StoreRing<Tile> ring_;
};

}  // namespace spmul::cuda
