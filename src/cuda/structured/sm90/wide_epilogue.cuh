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

  /// Only the rare epilogues call find_tile() for its corner.
  template <class FindTile>
  __device__ __forceinline__ void write(Sums sums, FindTile find_tile) {
    const Job& job = launch_.job;
    find_matrix_rows();
    if (job.only_stores && is_plain()) return sums.store(*this);
    if (job.has_usual_epilogue && is_plain()) return sums.finish_by_runs(job, *this);
    if constexpr (Tile.has_general_epilogue()) origin_ = ring_.corner_of(find_tile());
    sums.template finish_by_chunks<Tile.has_general_epilogue()>(job, origin_.moved(warp_ * 16, 0), *this);
  }

  // The next five are what WarpSums asks of a writer. A conversion cannot be predicated, so each type has its own code.
  template <class Visit>
  __device__ __forceinline__ void visit_type(Visit visit) const {
    launch_.job.out.type == Type::bf16 ? visit(Type::bf16) : visit(Type::fp16);
  }

  __device__ __forceinline__ void add_plainly(Values& chunk, Type type, int /*feature*/, int /*token*/) const {
    wait_for_buffer();
    typename Values::Pairs pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ptx::SharedAddress row = matrix_row(half);
      std::uint32_t four[4];
      along_tokens() ? ptx::load_matrices(four, row) : ptx::load_transposed_matrices(four, row);
      memcpy(pairs + 4 * half, four, sizeof(four));
    }
    chunk.add_pairs(pairs, type, launch_.job.addend_use);
  }

  template <bool HasAddend = false>
  __device__ __forceinline__ void store_plainly(const Values& chunk, Type type, int /*feature*/, int /*token*/) {
    typename Values::Pairs pairs;
    chunk.to_pairs(type, pairs);
    if constexpr (!HasAddend) wait_for_buffer();
#pragma unroll
    for (int half = 0; half < 2; ++half) ptx::store_matrices(matrix_row(half), pairs + 4 * half, !along_tokens());
    hand_over();
  }

  __device__ __forceinline__ void add_addend(Values& chunk, int feature, int token) const {
    if (is_plain()) return add_plainly(chunk, launch_.job.addend.type, feature, token);
    if (is_direct()) return direct_writer().add_addend(chunk, feature, token);
    wait_for_buffer();
    const Job& job = launch_.job;
    chunk.add_elements(job.addend.type, job.addend_use, [&]<int Bytes>(Values::Elements& elements) {
      if constexpr (Bytes != 2) {
        for_each_element<Bytes>(
            [&](ptx::SharedAddress from, int i) { elements[i] = ptx::load_shared_element<Bytes>(from); });
      }
    });
  }

  __device__ __forceinline__ void store(const Values& chunk, int feature, int token) {
    if (is_plain()) return store_plainly(chunk, launch_.job.out.type, feature, token);
    if (is_direct()) return direct_writer().store(chunk, feature, token);
    typename Values::Elements elements;
    chunk.to_elements(launch_.job.out.type, elements);
    wait_for_buffer();
    ring_.element_bytes() == 4 ? store_elements<4>(elements) : store_elements<1>(elements);
    hand_over();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool is_plain() const { return !is_direct() && ring_.element_bytes() == 2; }
  [[nodiscard]] __device__ __forceinline__ bool is_direct() const {
    return Tile.has_general_epilogue() && launch_.store_buffers == 0;
  }
  [[nodiscard]] __device__ __forceinline__ WarpWriter<Tile.warps()> direct_writer() const {
    return {launch_.job, origin_, static_cast<int>(warp_)};
  }
  [[nodiscard]] __device__ __forceinline__ bool along_tokens() const { return launch_.job.tokens_contiguous_in_out; }

  __device__ __forceinline__ void wait_for_buffer() const { ring_.received().wait(ring_.phase()); }

  /// The store warp has the fence for TMA. Here it would wait for each chunk to reach shared memory.
  __device__ __forceinline__ void hand_over() {
    __syncwarp();
    if (ptx::elect_one()) ring_.filled().arrive();
    ring_.advance();
  }

  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress matrix_row(int half) const {
    return matrix_rows_[half] + ring_.index() * 2 * store_buffer_elements;
  }

  __device__ __forceinline__ void find_matrix_rows() {
    const unsigned lane = ptx::lane_here(), row = lane % 8, matrix = lane / 8;
    const unsigned feature = warp_ * 16 + matrix % 2 * 8, token = matrix / 2 * 8;
    matrix_rows_[0] =
        along_tokens() ? ring_.swizzled(feature + row, 2 * token) : ring_.swizzled(token + row, 2 * feature);
    // The next 16 tokens are 32 bytes or 16 lines further on, and the swizzle makes that an exclusive or.
    matrix_rows_[1] = matrix_rows_[0] ^ (along_tokens() ? 32 : 16 * 128);
    for (ptx::SharedAddress& row : matrix_rows_) ptx::materialize(row += ring_.first_buffer());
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
  Origin origin_{};  ///< The warpgroup's corner.
  /// This lane's row for ldmatrix and stmatrix, for each 16 tokens of the first buffer.
  ptx::SharedAddress matrix_rows_[2]{};
};

}  // namespace spmul::cuda
