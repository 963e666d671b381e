// How results leave the wide kernel, one chunk of 64 features by 32 tokens at a time.
//
// Each consumer warpgroup has a ring of store buffers, and a thread that serves it. That thread does all the work for
// TMA, whose instructions are slow to set up, so the warpgroup's own warps only fill buffers and never wait for each
// other:
//
//     store thread  offers a buffer, with any addend in it          stores it, and offers it again once it is read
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

/// A lone thread takes some ten cycles an instruction, so what can be is worked out for the whole tile.
template <HopperTile Tile, bool HasAddend>
class StoreThread {
 public:
  __device__ __forceinline__ StoreThread(const HopperJob& launch, int warpgroup)
      : launch_(launch), to_offer_(launch, warpgroup), to_store_(launch, warpgroup) {
    ptx::prefetch_map(launch.out);
    ptx::wait_for_previous_kernel();
  }

  /// Returns once every buffer has been read, since shared memory must outlive the stores.
  __device__ __forceinline__ void serve(Origin tile) {
    const Job& job = launch_.job;
    const Origin origin = to_store_.corner_of(tile);
    const int tokens = min(origin.token_end - origin.token, Tile.tokens), rows = job.up_rows != 0 ? 1 : Tile.m_tiles();
    if (tokens <= 0) return;
    const int row_chunks = ceil_div(tokens, most_chunk_tokens);
    // TMA would write past a group's end, into the next one's tokens. The warps store that chunk themselves.
    const int stored_chunks = job.is_grouped() ? tokens / most_chunk_tokens : row_chunks;

    Cursor out(job.out, origin), addend(job.addend, origin);
    int offers = rows * row_chunks;
#pragma unroll 1
    for (int i = 0; i < launch_.store_buffers && offers > 0; ++i, --offers) offer(addend, row_chunks);
    if constexpr (HasAddend) prefetch(addend, row_chunks, offers);
#pragma unroll 1
    for (int chunk = 0; chunk < rows * row_chunks; ++chunk, out.advance(row_chunks), to_store_.advance()) {
      to_store_.filled().wait(to_store_.phase());
      if (out.column < stored_chunks) {
        for_each_box(out,
                     [&](int offset, ptx::Corner at) { ptx::store_box(launch_.out, at, to_store_.buffer() + offset); });
      }
      ptx::commit_stores();
      if (chunk == 0 || chunk > offers) continue;
      ptx::wait_for_store_reads<1>();
      offer(addend, row_chunks);
    }
    ptx::wait_for_store_reads<0>();
  }

 private:
  /// A chunk's corner in a view. Chunks come in the order in which WarpSums finishes them.
  struct Cursor {
    int feature, first_token, batch, column = 0;

    __device__ __forceinline__ Cursor(const View& view, Origin origin)
        : feature(origin.feature), first_token(origin.token), batch(view.batch_stride != 0 ? origin.batch : 0) {}

    __device__ __forceinline__ void advance(int row_chunks) {
      if (++column < row_chunks) return;
      column = 0;
      feature += Tile.warps().row_step();
    }
  };

  /// Calls visit(a box's offset in the buffer, its corner).
  template <class Visit>
  __device__ __forceinline__ void for_each_box(Cursor at, Visit visit) const {
    const bool along_tokens = launch_.job.tokens_contiguous_in_out;
    const int token = at.first_token + at.column * most_chunk_tokens;
    visit(0, ptx::Corner{along_tokens ? token : at.feature, along_tokens ? at.feature : token, at.batch});
    if (to_store_.element_bytes() == 4 && !along_tokens) [[unlikely]]
      visit(StoreRing<Tile>::box_bytes, ptx::Corner{at.feature + wgmma_m / 2, token, at.batch});
  }

  __device__ __forceinline__ void offer(Cursor& addend, int row_chunks) {
    to_offer_.received().arrive_expecting(HasAddend ? store_buffer_elements * to_offer_.element_bytes() : 0);
    if constexpr (HasAddend) {
      for_each_box(addend, [&](int offset, ptx::Corner at) {
        ptx::load_box(to_offer_.buffer() + offset, launch_.addend, at, to_offer_.received(), ptx::evict_normally());
      });
      addend.advance(row_chunks);
    }
    to_offer_.advance();
  }

  __device__ __forceinline__ void prefetch(Cursor addend, int row_chunks, int count) const {
#pragma unroll 1
    for (; count > 0; --count, addend.advance(row_chunks))
      for_each_box(addend, [&](int, ptx::Corner at) { ptx::prefetch_box(launch_.addend, at); });
  }

  const HopperJob& launch_;
  StoreRing<Tile> to_offer_, to_store_;
};

}  // namespace spmul::cuda
