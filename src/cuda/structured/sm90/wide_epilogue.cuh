// How a consumer warp of the wide kernel writes its part of a tile: into its warpgroup's ring of store buffers, where
// its results replace any addend. If the strides do not suit TMA, or the stages leave no room for buffers, it writes
// from its registers.
#pragma once

#include "cuda/structured/epilogue/warp_writer.cuh"
#include "cuda/structured/sm90/store_ring.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class ChunkWriter {
  using Sums = WarpSums<Accumulators<Tile>>;
  using Values = Sums::Values;
  static_assert(Sums::chunk_tokens == most_chunk_tokens);

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ ChunkWriter(const HopperJob& launch, int warp)
      : launch_(launch), warp_(warp % 4), ring_(launch, warp / 4) {}

  __device__ __forceinline__ void write(Sums sums, Origin tile) {
    origin_ = ring_.corner_of(tile);
    last_whole_chunk_ = launch_.job.is_grouped() ? tile.token_end - tile.token - most_chunk_tokens : Tile.tokens;
    find_matrix_rows();
    sums.template finish<Tile.has_general_epilogue()>(launch_.job, origin_.moved(warp_ * 16, 0), *this);
  }

  // The next five are what WarpSums asks of a writer.
  [[nodiscard]] __device__ __forceinline__ bool is_plain() const { return !is_direct() && ring_.element_bytes() == 2; }

  __device__ __forceinline__ void add_plainly(Values& chunk, int /*feature*/, int /*token*/) const {
    wait_for_buffer();
    typename Values::Pairs pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ptx::SharedAddress row = ring_.buffer() + matrix_rows_[half];
      std::uint32_t four[4];
      along_tokens() ? ptx::load_matrices(four, row) : ptx::load_transposed_matrices(four, row);
      memcpy(pairs + 4 * half, four, sizeof(four));
    }
    chunk.add_pairs(pairs, launch_.job.addend.type, launch_.job.addend_factor);
  }

  template <bool HasAddend = false>
  __device__ __forceinline__ void store_plainly(const Values& chunk, int feature, int token) {
    typename Values::Pairs pairs;
    chunk.to_pairs(launch_.job.out.type, pairs);
    if constexpr (!HasAddend) wait_for_buffer();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ptx::store_matrices(ring_.buffer() + matrix_rows_[half], pairs + 4 * half, !along_tokens());
    hand_over(feature, token);
  }

  __device__ __forceinline__ void add_addend(Values& chunk, int feature, int token) const {
    if (is_plain()) return add_plainly(chunk, feature, token);
    if (is_direct()) return direct_writer().add_addend(chunk, feature, token);
    wait_for_buffer();
    const Job& job = launch_.job;
    chunk.add_elements(job.addend.type, job.addend_factor, [&]<int Bytes>(Values::Elements& elements) {
      if constexpr (Bytes != 2) {
        for_each_element<Bytes>(
            [&](ptx::SharedAddress from, int i) { elements[i] = ptx::load_shared_element<Bytes>(from); });
      }
    });
  }

  __device__ __forceinline__ void store(const Values& chunk, int feature, int token) {
    if (is_plain()) return store_plainly(chunk, feature, token);
    if (is_direct()) return direct_writer().store(chunk, feature, token);
    typename Values::Elements elements;
    chunk.to_elements(launch_.job.out.type, elements);
    wait_for_buffer();
    ring_.element_bytes() == 4 ? store_elements<4>(elements) : store_elements<1>(elements);
    hand_over(feature, token);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool is_direct() const {
    return Tile.has_general_epilogue() && launch_.store_buffers == 0;
  }
  [[nodiscard]] __device__ __forceinline__ WarpWriter<Tile.warps()> direct_writer() const {
    return {launch_.job, origin_, static_cast<int>(warp_)};
  }
  [[nodiscard]] __device__ __forceinline__ bool along_tokens() const { return launch_.job.tokens_contiguous_in_out; }

  __device__ __forceinline__ void wait_for_buffer() const { ring_.received().wait(ring_.phase()); }

  __device__ __forceinline__ void hand_over(int feature, int token) {
    if (token > last_whole_chunk_) [[unlikely]]
      store_last_tokens(origin_.moved(feature, token));
    ptx::fence_for_tma();
    __syncwarp();
    if (ptx::elect_one()) ring_.filled().arrive();
    ring_.advance();
  }

  /// A chunk in which a group ends is not for TMA. Each lane copies the warp's features of one token.
  __device__ __forceinline__ void store_last_tokens(Origin chunk) const {
    const View& out = launch_.job.out;
    const int line = ptx::lane_here(), size = ring_.element_bytes();
    const int end = min(static_cast<int>(out.cols) - chunk.feature, 16 * static_cast<int>(warp_ + 1)) * size;
    auto* to = static_cast<std::byte*>(out.data) + ((chunk.token + line) * out.row_stride + chunk.feature) * size;
    __syncwarp();
    if (line >= chunk.token_end - chunk.token) return;
#pragma unroll 1
    for (int byte = 16 * warp_ * size; byte < end; byte += 16)
      *reinterpret_cast<uint4*>(to + byte) = ptx::load_shared_vector(ring_.buffer() + ring_.swizzled(line, byte));
  }

  __device__ __forceinline__ void find_matrix_rows() {
    const unsigned lane = ptx::lane_here(), row = lane % 8, matrix = lane / 8;
    const unsigned feature = warp_ * 16 + matrix % 2 * 8, token = matrix / 2 * 8;
    matrix_rows_[0] =
        along_tokens() ? ring_.swizzled(feature + row, 2 * token) : ring_.swizzled(token + row, 2 * feature);
    // The next 16 tokens are 32 bytes or 16 lines further on, and the swizzle makes that an exclusive or.
    matrix_rows_[1] = matrix_rows_[0] ^ (along_tokens() ? 32 : 16 * 128);
    for (unsigned& offset : matrix_rows_) ptx::materialize(offset);
  }

  /// Calls visit(address, i) for each of this lane's values.
  template <int Bytes, class Visit>
  __device__ __forceinline__ void for_each_element(Visit visit) const {
    const unsigned feature = warp_ * 16 + Values::lane_feature(), token = Values::lane_token();
#pragma unroll
    for (int i = 0; i < Values::count; ++i) {
      const unsigned own_feature = feature + Values::feature(i), own_token = token + Values::token(i);
      const unsigned line = along_tokens() ? own_feature : own_token, place = along_tokens() ? own_token : own_feature;
      visit(ring_.buffer() + ring_.swizzled(line, Bytes * place), i);
    }
  }

  template <int Bytes>
  __device__ __forceinline__ void store_elements(const Values::Elements& elements) const {
    for_each_element<Bytes>([&](ptx::SharedAddress to, int i) { ptx::store_shared_element<Bytes>(to, elements[i]); });
  }

  const HopperJob& launch_;
  unsigned warp_;  ///< In its warpgroup.
  StoreRing<Tile> ring_;
  Origin origin_{};            ///< The warpgroup's corner.
  int last_whole_chunk_ = 0;   ///< A chunk that starts after this token holds the end of a group.
  unsigned matrix_rows_[2]{};  ///< This lane's row for ldmatrix and stmatrix, for each 16 tokens of a buffer.
};

}  // namespace spmul::cuda
