// How a warp writes its warp tile from registers straight to memory, with no barrier.
//
// That suits the end of a short kernel, which nothing overlaps. For a plain output, a store writes 16 elements, which
// are one sector, in each of 8 lines along the contiguous axis. A plain addend is read in the same way.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/epilogue/accumulators.cuh"

namespace spmul::cuda {

template <WarpGrid Warps>
class WarpWriter {
  static constexpr int chunk_tokens = std::min(Warps.warp_tokens(), most_chunk_tokens);
  using Values = Chunk<chunk_tokens>;
  using Pairs = Values::Pairs;

 public:
  /// This works out the addresses. A kernel with registers to spare constructs it while waiting for its first stage.
  __device__ __forceinline__ WarpWriter(const Job& job, Origin tile, int warp)
      : job_(job), first_(tile.moved(first_feature(warp), first_token(warp))) {
    const Origin own = lane_corner();
    features_left_ = static_cast<int>(job.features()) - own.feature;
    tokens_left_ = min(first_.token_end, first_.token + Warps.warp_tokens()) - own.token;
    corner_ = &job.out.at<std::uint16_t>(own.batch, own.token, own.feature);
    ptx::materialize(features_left_);
    ptx::materialize(tokens_left_);
    ptx::materialize(corner_);
  }

  /// The part of a tile's operands that belongs to a warp.
  __device__ __forceinline__ static OperandView own_operands(OperandView operands, int warp) {
    return operands.from(first_feature(warp), first_token(warp));
  }

  template <class Registers>
  __device__ __forceinline__ void write(WarpSums<Registers> sums) const {
    if (job_.only_stores) return sums.store(*this);
    const bool is_plain = job_.out_is_plain && (job_.adds == Job::Adds::nothing || job_.addend_is_plain);
    job_.has_usual_epilogue&& is_plain ? sums.finish_by_runs(job_, *this)
                                       : sums.template finish_by_chunks<true>(job_, first_, *this);
  }

  // The rest is what WarpSums asks of a writer.
  template <class Visit>
  __device__ __forceinline__ void visit_type(Visit visit) const {
    visit(job_.out.type);
  }

  template <bool HasAddend = false>
  __device__ __forceinline__ void store_plainly(const Values& chunk, Type type, int feature, int token) const {
    Pairs pairs;
    chunk.to_pairs(type, pairs);
    for_each_run(
        job_.out, corner_, feature, token, [&](int left, int right, std::uint16_t* to, bool exists, auto turn) {
          ptx::store_if(exists, to, exchanged({turn(pairs[left]), right < Values::count / 2 ? turn(pairs[right]) : 0}));
        });
  }

  __device__ __forceinline__ void store(const Values& chunk, int feature, int token) const {
    if (job_.out_is_plain) return store_plainly(chunk, job_.out.type, feature, token);
    const ElementAccess<chunk_tokens> access(job_, first_.moved(feature, token));
    typename Values::Elements elements;
    if (size_of(job_.out.type) != 2) {
      chunk.to_elements(job_.out.type, elements);
      return size_of(job_.out.type) == 4 ? access.template store<4>(elements) : access.template store<1>(elements);
    }
    Pairs pairs;
    chunk.to_pairs(job_.out.type, pairs);
#pragma unroll
    for (int i = 0; i < Values::count; ++i) elements[i] = pairs[i / 2] >> i % 2 * 16;
    access.template store<2>(elements);
  }

  __device__ __forceinline__ void add_addend(Values& chunk, int feature, int token) const {
    if (job_.addend_is_plain) return add_plainly(chunk, job_.addend.type, feature, token);
    ElementAccess<chunk_tokens>(job_, first_.moved(feature, token)).add_addend(chunk);
  }

  __device__ __forceinline__ void add_plainly(Values& chunk, Type type, int feature, int token) const {
    const View& addend = job_.addend;
    const Origin own = lane_corner();
    auto* corner = &addend.at<std::uint16_t>(own.batch, own.token, own.feature);
    uint2 runs[Values::count / 2];
    for_each_run(addend, corner, feature, token, [&](int left, int, std::uint16_t* from, bool exists, auto) {
      runs[left] = ptx::load_pair_if(exists, from);
    });
    Pairs pairs;
    for_each_run(addend, corner, feature, token, [&](int left, int right, std::uint16_t*, bool, auto turn) {
      const uint2 matrices = exchanged(runs[left]);
      pairs[left] = turn(matrices.x);
      if (right < Values::count / 2) pairs[right] = turn(matrices.y);
    });
    chunk.add_pairs(pairs, type, job_.addend_use);
  }

 private:
  __device__ __forceinline__ static int first_feature(int warp) { return 16 * Warps.row_of(warp); }
  __device__ __forceinline__ static int first_token(int warp) { return Warps.column_of(warp) * Warps.warp_tokens(); }

  /// Where this lane's first run of four elements starts.
  [[nodiscard]] __device__ __forceinline__ Origin lane_corner() const {
    const int lane = ptx::lane_here(), line = lane / 4, column = lane % 2 * 8 + lane / 2 % 2 * 4;
    return job_.tokens_contiguous_in_out ? first_.moved(line, column) : first_.moved(column, line);
  }

  /// Calls visit(left, right, address, exists, turn) for each of a lane's runs in a chunk. `left` and `right` index the
  /// Pairs of two 8x8 matrices that lie side by side in memory, once turn() has put their rows along its lines.
  template <class Visit>
  __device__ __forceinline__ void for_each_run(const View& view, std::uint16_t* corner, int feature, int token,
                                               Visit visit) const {
    if (job_.tokens_contiguous_in_out) {
#pragma unroll
      for (int i = 0; i < Values::count / 2; i += 4, token += 16) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          visit(i + half, i + 2 + half, corner + (feature + 8 * half) * view.col_stride + token,
                feature + 8 * half < features_left_ && token < tokens_left_, [](std::uint32_t pair) { return pair; });
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < Values::count / 2; i += 2, token += 8) {
        visit(i, i + 1, corner + token * view.row_stride + feature, feature < features_left_ && token < tokens_left_,
              [](std::uint32_t pair) { return ptx::transposed(pair); });
      }
    }
  }

  /// Of two 8x8 matrices side by side, an even lane takes four elements of the left and an odd lane of the right. Doing
  /// so twice gives the matrices back.
  __device__ __forceinline__ static uint2 exchanged(uint2 own) {
    const bool is_odd = threadIdx.x % 2 != 0;
    const std::uint32_t neighbours = __shfl_xor_sync(~0U, is_odd ? own.x : own.y, 1);
    return {is_odd ? neighbours : own.x, is_odd ? own.y : neighbours};
  }

  const Job& job_;
  Origin first_;
  int features_left_, tokens_left_;
  std::uint16_t* corner_;
};

}  // namespace spmul::cuda
