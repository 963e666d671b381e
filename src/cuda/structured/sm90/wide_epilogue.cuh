// How a warpgroup of the wide kernel writes its part of a tile, one chunk of 64 features by 32 tokens at a time.
//
// Each chunk passes through the next of a ring of store buffers, which TMA drains while the warpgroup goes on. TMA
// drops what lies outside the output. An addend arrives in the same buffer, a few chunks ahead, and its results replace
// it.
// If the strides do not suit TMA, or the stages leave no room for buffers, each warp writes from its registers.
#pragma once

#include "cuda/structured/epilogue/warp_writer.cuh"
#include "cuda/structured/sm90/pipeline.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class ChunkWriter {
  using Sums = WarpSums<Accumulators<Tile>>;
  using Values = Sums::Values;
  static_assert(Sums::chunk_tokens == most_chunk_tokens);
  /// A line is at most 128 bytes, so 64 features of 4 bytes lie in two boxes of this size.
  static constexpr int box_bytes = most_chunk_tokens * slice_bytes;

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ ChunkWriter(const HopperJob& launch, int warp) : launch_(launch), warp_(warp) {}

  /// `threads` threads that have time to spare bring a tile's addend into L2, while the tile is being multiplied.
  __device__ __forceinline__ static void prefetch_addend(const HopperJob& launch, Origin tile, int thread,
                                                         int threads) {
    const Job& job = launch.job;
    if (launch.store_buffers == 0 || job.adds == Job::Adds::nothing) return;
    const int features =
        min(Tile.features >> (job.up_rows != 0 ? 1 : 0), static_cast<int>(job.features()) - tile.feature);
    const int tokens = min(Tile.tokens, tile.token_end - tile.token), size = size_of(job.addend.type);
    const bool along_tokens = job.tokens_contiguous_in_out;
#pragma unroll 1
    for (int line = thread; line < (along_tokens ? features : tokens); line += threads) {
      const std::byte* start = job.addend.address(tile.batch, tile.token + (along_tokens ? 0 : line),
                                                  tile.feature + (along_tokens ? line : 0));
#pragma unroll 1
      for (int byte = 0; byte < (along_tokens ? tokens : features) * size; byte += 128)
        ptx::prefetch_to_l2(start + byte);
    }
  }

  __device__ __forceinline__ void start(Origin tile) {
    origin_ = tile.moved(Tile.consumers() > 1 ? warp_ / 4 * wgmma_m : 0, 0);
    matrix_row_ = first_matrix_row();
    if (launch_.job.adds == Job::Adds::nothing || is_direct() || tokens() <= 0) return;
    ptx::wait_for_store_reads<0>();
    sync_warpgroup();
    if (!is_leader()) return;
#pragma unroll 1
    for (int ahead = 0; ahead < launch_.store_buffers - 1; ++ahead) load_addend(0, 0, ahead);
  }

  __device__ __forceinline__ void write(Sums sums) {
    sums.template finish<Tile.has_general_epilogue()>(launch_.job, origin_.moved(warp_ % 4 * 16, 0), *this);
  }

  /// Shared memory must outlive the stores that read it.
  __device__ __forceinline__ static void finish() { ptx::wait_for_store_reads<0>(); }

  // The next four are what WarpSums asks of a writer.
  [[nodiscard]] __device__ __forceinline__ bool is_plain() const {
    return !is_direct() && (!launch_.job.is_grouped() || tokens() == Tile.tokens);
  }

  __device__ __forceinline__ void store_plainly(const Values::Pairs& pairs, int feature, int token) {
    const ptx::SharedAddress buffer = buffer_at(next_buffer_, 2);
    store_matrices(buffer, pairs);
    hand_over();
    if (is_leader()) {
      ptx::store_box(launch_.out, corner(launch_.job.out, feature, token), buffer);
      ptx::commit_stores();
    }
    next_buffer_ = next_buffer_ + 1 == launch_.store_buffers ? 0 : next_buffer_ + 1;
  }

  __device__ __forceinline__ void store(const Values& chunk, int feature, int token) {
    if (is_direct()) return direct_writer().store(chunk, feature, token);
    const Job& job = launch_.job;
    const ptx::SharedAddress buffer = buffer_at(next_buffer_, element_bytes());
    if (element_bytes() == 2) {
      typename Values::Pairs pairs;
      chunk.to_pairs(job.out.type, pairs);
      store_matrices(buffer, pairs);
    } else {
      typename Values::Elements elements;
      chunk.to_elements(job.out.type, elements);
      element_bytes() == 4 ? store_elements<4>(buffer, elements) : store_elements<1>(buffer, elements);
    }
    hand_over();
    const bool crosses_groups = job.is_grouped() && tokens() - token < most_chunk_tokens;
    if (crosses_groups) copy_last_tokens(buffer, feature, token);
    if (is_leader()) {
      if (!crosses_groups) {
        for_each_box(buffer, feature, [&](ptx::SharedAddress box, int first) {
          ptx::store_box(launch_.out, corner(job.out, first, token), box);
        });
      }
      ptx::commit_stores();
      if (job.adds != Job::Adds::nothing) {
        ptx::wait_for_store_reads<1>();
        load_addend(feature, token, launch_.store_buffers - 1);
      }
    }
    if (++next_buffer_ == launch_.store_buffers) {
      next_buffer_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ __forceinline__ void add_addend(Values& chunk, int feature, int token) const {
    if (is_direct()) return direct_writer().add_addend(chunk, feature, token);
    const Job& job = launch_.job;
    const ptx::SharedAddress buffer = buffer_at(next_buffer_, element_bytes());
    received(next_buffer_).wait(phase_);
    if (element_bytes() == 2) {
      typename Values::Pairs pairs;
      for_each_matrix_row(buffer, [&](ptx::SharedAddress row, int first) {
        std::uint32_t four[4];
        along_tokens() ? ptx::load_matrices(four, row) : ptx::load_transposed_matrices(four, row);
        memcpy(pairs + first, four, sizeof(four));
      });
      return chunk.add_pairs(pairs, job.addend.type, job.addend_factor);
    }
    chunk.add_elements(job.addend.type, job.addend_factor, [&]<int Bytes>(Values::Elements& elements) {
      if constexpr (Bytes != 2) {
        for_each_element<Bytes>(
            buffer, [&](ptx::SharedAddress from, int i) { elements[i] = ptx::load_shared_element<Bytes>(from); });
      }
    });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool is_direct() const {
    return Tile.has_general_epilogue() && launch_.store_buffers == 0;
  }
  [[nodiscard]] __device__ __forceinline__ WarpWriter<Tile.warps()> direct_writer() const {
    return {launch_.job, origin_, static_cast<int>(warp_ % 4)};
  }

  [[nodiscard]] __device__ __forceinline__ bool along_tokens() const { return launch_.job.tokens_contiguous_in_out; }
  [[nodiscard]] __device__ __forceinline__ int element_bytes() const {
    return Tile.has_general_epilogue() ? launch_.out_element_bytes : 2;
  }
  [[nodiscard]] __device__ __forceinline__ int tokens() const {
    return min(origin_.token_end - origin_.token, Tile.tokens);
  }
  [[nodiscard]] __device__ __forceinline__ bool is_leader() const { return warp_ % 4 == 0 && ptx::elect_one(); }
  __device__ __forceinline__ void sync_warpgroup() const { ptx::sync_threads<128>(1 + warp_ / 4); }

  /// The warpgroups share the memory that follows the stages.
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress buffer_at(int index, int element_bytes) const {
    return shared_header<Tile>().stages() + launch_.store_buffers_offset +
           (warp_ / 4 * launch_.store_buffers + index) * store_buffer_elements * element_bytes;
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& received(int index) const {
    return shared_header<Tile>().received[warp_ / 4 * most_store_buffers + index];
  }

  [[nodiscard]] __device__ __forceinline__ ptx::Corner corner(const View& view, int feature, int token) const {
    const Origin at = origin_.moved(feature, token);
    return {along_tokens() ? at.token : at.feature, along_tokens() ? at.feature : at.token,
            view.batch_stride != 0 ? at.batch : 0};
  }

  /// Calls visit(box, its first feature).
  template <class Visit>
  __device__ __forceinline__ void for_each_box(ptx::SharedAddress buffer, int feature, Visit visit) const {
    visit(buffer, feature);
    if (element_bytes() == 4 && !along_tokens()) visit(buffer + box_bytes, feature + wgmma_m / 2);
  }

  /// Where TMA's swizzle puts a byte of a line.
  [[nodiscard]] __device__ __forceinline__ unsigned swizzled(unsigned line, unsigned byte) const {
    const unsigned length = launch_.store_line_bytes, plain = line * length + byte % slice_bytes;
    return byte / slice_bytes * box_bytes + (plain ^ (plain >> 3 & (length - 16)));
  }

  /// Calls visit(address, first of four Pairs) with this lane's row for ldmatrix or stmatrix, for each 16 tokens.
  template <class Visit>
  __device__ __forceinline__ void for_each_matrix_row(ptx::SharedAddress buffer, Visit visit) const {
    visit(buffer + matrix_row_, 0);
    // The next 16 tokens are 32 bytes or 16 lines further on, and the swizzle makes that an exclusive or.
    visit(buffer + (matrix_row_ ^ (along_tokens() ? 32 : 16 * 128)), 4);
  }

  [[nodiscard]] __device__ __forceinline__ unsigned first_matrix_row() const {
    const unsigned lane = ptx::lane_here(), row = lane % 8, matrix = lane / 8;
    const unsigned feature = warp_ % 4 * 16 + matrix % 2 * 8, token = matrix / 2 * 8;
    unsigned offset = along_tokens() ? swizzled(feature + row, 2 * token) : swizzled(token + row, 2 * feature);
    ptx::materialize(offset);
    return offset;
  }

  __device__ __forceinline__ void store_matrices(ptx::SharedAddress buffer, const Values::Pairs& pairs) const {
    for_each_matrix_row(
        buffer, [&](ptx::SharedAddress row, int first) { ptx::store_matrices(row, pairs + first, !along_tokens()); });
  }

  /// Calls visit(address, i) for each of this lane's values.
  template <int Bytes, class Visit>
  __device__ __forceinline__ void for_each_element(ptx::SharedAddress buffer, Visit visit) const {
    const unsigned feature = warp_ % 4 * 16 + Values::lane_feature(), token = Values::lane_token();
#pragma unroll
    for (int i = 0; i < Values::count; ++i) {
      const unsigned own_feature = feature + Values::feature(i), own_token = token + Values::token(i);
      visit(buffer +
                swizzled(along_tokens() ? own_feature : own_token, Bytes * (along_tokens() ? own_token : own_feature)),
            i);
    }
  }

  template <int Bytes>
  __device__ __forceinline__ void store_elements(ptx::SharedAddress buffer, const Values::Elements& elements) const {
    for_each_element<Bytes>(buffer,
                            [&](ptx::SharedAddress to, int i) { ptx::store_shared_element<Bytes>(to, elements[i]); });
  }

  /// Makes a filled buffer visible to TMA. The barrier also tells everyone that the next chunk's buffer is free.
  __device__ __forceinline__ void hand_over() const {
    ptx::fence_for_tma();
    // The count of stores that may be pending must be a constant, so there is a wait for 7, 5, 3 and 2 buffers.
    ptx::wait_for_store_reads<most_store_buffers - 2>();
    ptx::wait_for_store_reads<most_store_buffers - 4>(launch_.store_buffers < most_store_buffers);
    ptx::wait_for_store_reads<most_store_buffers - 6>(launch_.store_buffers < most_store_buffers - 2);
    ptx::wait_for_store_reads<0>(launch_.store_buffers == fewest_store_buffers);
    sync_warpgroup();
  }

  /// Asks for the addend of the chunk that follows the next buffer's by `ahead`, if the tile has one.
  __device__ __forceinline__ void load_addend(int feature, int token, int ahead) const {
    constexpr int row_step = Tile.warps().row_step();
    const int row_tokens = round_up(tokens(), most_chunk_tokens);
#pragma unroll 1
    for (token += ahead * most_chunk_tokens; token >= row_tokens; token -= row_tokens) feature += row_step;
    if (feature >= (launch_.job.up_rows != 0 ? row_step : Tile.features)) return;
    int index = next_buffer_ + ahead;
    if (index >= launch_.store_buffers) index -= launch_.store_buffers;
    received(index).arrive_expecting(store_buffer_elements * element_bytes());
    for_each_box(buffer_at(index, element_bytes()), feature, [&](ptx::SharedAddress box, int first) {
      ptx::load_box(box, launch_.addend, corner(launch_.job.addend, first, token), received(index),
                    ptx::evict_normally());
    });
  }

  /// TMA would write past a group's end, into the next one's tokens. So the warpgroup copies these itself.
  __device__ __forceinline__ void copy_last_tokens(ptx::SharedAddress buffer, int feature, int token) const {
    const View& out = launch_.job.out;
    const Origin first = origin_.moved(feature, token);
    const int lane = ptx::lane_here(), line = warp_ % 4 * 8 + lane / 4;
    if (line >= first.token_end - first.token) return;
    const int bytes = min(static_cast<int>(out.cols) - first.feature, wgmma_m) * element_bytes();
    std::byte* to =
        static_cast<std::byte*>(out.data) + ((first.token + line) * out.row_stride + first.feature) * element_bytes();
#pragma unroll 1
    for (int byte = lane % 4 * 16; byte < bytes; byte += 64)
      *reinterpret_cast<uint4*>(to + byte) = ptx::load_shared_vector(buffer + swizzled(line, byte));
  }

  const HopperJob& launch_;
  unsigned warp_;
  unsigned matrix_row_ = 0;
  Origin origin_{};  ///< The warpgroup's corner.
  int next_buffer_ = 0;
  std::uint32_t phase_ = 0;  ///< The parity of the passes made over the buffers, for the addends' barriers.
};

}  // namespace spmul::cuda
