// From the accumulators to the result. The sums pass through shared memory, in lines that run as the result's memory
// does. So one loop adds up a split k, mends what is not finite, and stores whole sectors in either order.
#pragma once

#include <cstdlib>

#include "cuda/general/launch.cuh"
#include "cuda/general/tensor_cores/kernel.hpp"
#include "cuda/ptx/dense.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::general::device::bitmap {

inline constexpr int consumer_threads = warps * warp_size;
/// The neighbouring results that a thread finishes at once.
inline constexpr int piece_size = 8;

/// The result, turned so that its rows are the lines.
struct Output {
  bool lines_are_tokens;
  View out, c;
  float alpha, beta;
  bool is_aligned;

  explicit Output(const Scaling& scaling)
      : lines_are_tokens(scaling.out.cols == 1 || std::abs(scaling.out.row_stride) < std::abs(scaling.out.col_stride)),
        out(lines_are_tokens ? scaling.out.transposed() : scaling.out),
        c(lines_are_tokens ? scaling.c.transposed() : scaling.c),
        alpha(scaling.alpha.as<float>()),
        beta(scaling.beta.as<float>()),
        is_aligned(out.has_aligned_rows(sizeof(uint4))) {}
};

/// One result from the stored entries alone. The tensor cores multiply by the absent ones too, as zeros, so an infinity
/// or a NaN in x spoils every sum of its token. A sum that comes out finite has met neither.
template <class T>
__device__ __forceinline__ float sum_of_stored(const Csr& a, const View& x, int row, int token) {
  constexpr int at_once = 8;
  const T* dense = &x.at<T>(0, token, 0);
  const std::int64_t end = a.offsets[row + 1];
  float sum = 0;
  for (std::int64_t first = a.offsets[row]; first < end && !isnan(sum); first += at_once) {
#pragma unroll
    for (int k = 0; k < at_once; ++k) {
      // Steps beyond the end repeat the last entry, so that no branch parts the loads.
      const std::int64_t i = min(first + k, end - 1);
      const float term = to_sum(a.values_as<T>()[i]) * to_sum(dense[a.columns[i]]);
      sum += first + k < end ? term : 0;
    }
  }
  return sum;
}

template <class T, int Tokens>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Output& output, ptx::SharedAddress staged, int first_row, int first_token)
      : output_(output),
        staged_(staged),
        line_size_(output.lines_are_tokens ? strip_rows : Tokens),
        pitch_((line_size_ + line_padding) * sizeof(float)),
        first_line_(output.lines_are_tokens ? first_token : first_row),
        first_along_(output.lines_are_tokens ? first_row : first_token) {}

  /// Lane 4i + j of a warp has tokens 2j and 2j + 1 of rows i and i + 8, and so on for each 8 tokens.
  __device__ __forceinline__ void stage(int warp, int lane) const {
    const std::uint32_t row_step = output_.lines_are_tokens ? sizeof(float) : pitch_;
    const std::uint32_t token_step = output_.lines_are_tokens ? pitch_ : sizeof(float);
    const ptx::SharedAddress own = staged_ + (warp * warp_rows + lane / 4) * row_step + lane % 4 * 2 * token_step;
    cuda::unrolled<Tokens / 2>([&](auto i) {
      ptx::store_shared(own + i / 2 % 2 * 8 * row_step + (i / 4 * 8 + i % 2) * token_step, ptx::accumulator<i>());
    });
  }

  /// Each block of the cluster takes a run of the pieces, and each adds the parts in the same order.
  __device__ __forceinline__ void finish(const Csr& a, const View& x, int rank, int split) const {
    const int shift = floor_log2(line_size_ / piece_size);
    const int lines = min(strip_rows * Tokens / line_size_, static_cast<int>(output_.out.rows) - first_line_);
    if (split == 1 && store_if_plain(lines, shift)) return;
    const int run = ceil_div(lines << shift, split), end = min((rank + 1) * run, lines << shift);
#pragma unroll 1
    for (int piece = rank * run + threadIdx.x; piece < end; piece += consumer_threads) {
      const int line = piece >> shift, along = (piece - (line << shift)) * piece_size;
      const int count = min(piece_size, static_cast<int>(output_.out.cols) - first_along_ - along);
      if (count <= 0) continue;
      float sums[piece_size]{};
      add_parts(staged_ + line * pitch_ + along * sizeof(float), split, sums);
      mend(a, x, first_line_ + line, first_along_ + along, count, sums);
      if (output_.out.type == Type::fp32)
        store<float>(first_line_ + line, first_along_ + along, count, sums);
      else
        store<T>(first_line_ + line, first_along_ + along, count, sums);
    }
  }

 private:
  /// The usual case, with no branch between a thread's pieces to make each wait for the last. It is false if they are
  /// still to be done, as when a sum is not finite.
  __device__ __forceinline__ bool store_if_plain(int lines, int shift) const {
    const View& out = output_.out;
    if (out.type == Type::fp32 || output_.c.is_present() || !output_.is_aligned) return false;
    const int along = (threadIdx.x & ((1 << shift) - 1)) * piece_size;
    if (first_along_ + along + piece_size > out.cols) return false;
    float zero = 0;  // It stays 0 unless a sum is an infinity or a NaN.
#pragma unroll 4
    for (int line = threadIdx.x >> shift; line < lines; line += consumer_threads >> shift) {
      const ptx::SharedAddress from = staged_ + line * pitch_ + along * sizeof(float);
      const uint4 halves[2] = {ptx::load_shared_vector(from), ptx::load_shared_vector(from + sizeof(uint4))};
      float sums[piece_size];
      memcpy(sums, halves, sizeof(sums));
#pragma unroll
      for (float& sum : sums) {
        zero += 0 * sum;
        sum *= output_.alpha;
      }
      store_piece(&out.at<T>(0, first_line_ + line, first_along_ + along), sums);
    }
    return zero == 0;
  }

  __device__ __forceinline__ static void add_parts(ptx::SharedAddress piece, int split, float (&sums)[piece_size]) {
#pragma unroll 2
    for (int rank = 0; rank < split; ++rank) {
      const ptx::SharedAddress from = ptx::in_block(rank, piece);
      const float4 low = ptx::fetch_vector(from), high = ptx::fetch_vector(from + sizeof(float4));
      const float part[piece_size] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int j = 0; j < piece_size; ++j) sums[j] += part[j];
    }
  }

  __device__ __forceinline__ void mend(const Csr& a, const View& x, int line, int along, int count,
                                       float (&sums)[piece_size]) const {
    unsigned spoiled = 0;
#pragma unroll
    for (int j = 0; j < piece_size; ++j) spoiled |= isfinite(sums[j]) ? 0 : 1U << j;
#pragma unroll 1
    for (spoiled &= (1U << count) - 1; spoiled != 0; spoiled &= spoiled - 1) {
      const int which = __ffs(spoiled) - 1;
      const bool turned = output_.lines_are_tokens;
      const float sum = sum_of_stored<T>(a, x, turned ? along + which : line, turned ? line : along + which);
#pragma unroll
      for (int j = 0; j < piece_size; ++j) sums[j] = j == which ? sum : sums[j];
    }
  }

  __device__ __forceinline__ static void store_piece(T* to, const float (&sums)[piece_size]) {
    const auto pair = [&](int j) { return ptx::round_pair(sums[j], sums[j + 1], std::is_same_v<T, Bf16>); };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }

  __device__ __forceinline__ static void store_piece(float* to, const float (&sums)[piece_size]) {
    reinterpret_cast<float4*>(to)[0] = {sums[0], sums[1], sums[2], sums[3]};
    reinterpret_cast<float4*>(to)[1] = {sums[4], sums[5], sums[6], sums[7]};
  }

  /// As Scaling::store, but with all of c's loads before the first store, which might overwrite it.
  template <class Out>
  __device__ __forceinline__ void store(int line, int along, int count, float (&sums)[piece_size]) const {
    const View &out = output_.out, &c = output_.c;
#pragma unroll
    for (float& sum : sums) sum *= output_.alpha;
    if (c.is_present()) {
#pragma unroll
      for (int j = 0; j < piece_size; ++j)
        sums[j] += output_.beta * to_sum(c.at<Out>(0, line, along + min(j, count - 1)));
    }
    if (output_.is_aligned && count == piece_size) return store_piece(&out.at<Out>(0, line, along), sums);
#pragma unroll
    for (int j = 0; j < piece_size; ++j) {
      if (j < count) out.at<Out>(0, line, along + j) = from_sum<Out>(sums[j]);
    }
  }

  const Output& output_;
  ptx::SharedAddress staged_;
  int line_size_;
  std::uint32_t pitch_;
  int first_line_, first_along_;
};

}  // namespace spmul::general::device::bitmap
