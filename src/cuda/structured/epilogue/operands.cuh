// The scales and biases of a tile's epilogue.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/structured/job.hpp"
#include "cuda/structured/scheduler/batched.hpp"

namespace spmul::cuda {

/// A tile's scales (x) and biases (y), from some corner on. The features' scales include alpha.
struct OperandView {
  const float2 *by_feature, *by_token;

  [[nodiscard]] __device__ __forceinline__ OperandView from(int feature, int token) const {
    return {by_feature + feature, by_token + token};
  }

  [[nodiscard]] __device__ __forceinline__ static float apply(float sum, float2 feature) {
    return sum * feature.x + feature.y;
  }
  [[nodiscard]] __device__ __forceinline__ static float apply(float sum, float2 feature, float2 token) {
    return apply(sum * token.x, feature) + token.y;
  }
};

/// An element of a scale or a bias, or `absent`. For fp32, bf16 and fp16 nothing branches, so loads can overlap.
template <bool HasUsualType>
__device__ __forceinline__ float operand_or(float absent, const View& view, bool is_wanted, int batch, int token,
                                            int row) {
  const bool exists = is_wanted && view.is_present();
  if constexpr (HasUsualType) {
    const bool is_half = view.type != Type::fp32;
    const std::byte* from =
        static_cast<const std::byte*>(view.data) + view.offset(batch, token, row) * (is_half ? 2 : 4);
    const std::uint32_t half = ptx::load_if<2>(exists && is_half, from),
                        whole = ptx::load_if<4>(exists && !is_half, from);
    return !exists ? absent : (is_half ? ptx::widen_half(half, view.type == Type::bf16) : __uint_as_float(whole));
  } else {
    return exists ? view.load<float>(batch, token, row) : absent;
  }
}

/// These are loaded into shared memory before the tile has been multiplied, so that the epilogue need not wait.
template <int Features, int Tokens>
struct alignas(16) TileOperands {
  float2 scale_and_bias[Features + Tokens];

  /// Starts the features' operands on their way from memory, which is safe before the previous kernel has ended.
  __device__ __forceinline__ static void prefetch(const Job& job, Origin origin, int thread) {
    const int row = row_of(job, origin, thread);
    if (thread >= Features || row >= job.weight.rows) return;
    const Epilogue& e = job.epilogue;
    if (e.feature_scale.is_present()) ptx::prefetch_to_l2(e.feature_scale.address(origin.batch, 0, row));
    if (e.bias.is_present()) ptx::prefetch_to_l2(e.bias.address(origin.batch, 0, row));
  }

  /// `Threads` threads call this, and `thread` counts them.
  template <int Threads>
  __device__ __forceinline__ void load(const Job& job, Origin origin, int thread) {
    static_assert(sizeof(TileOperands) == operand_bytes(Features, Tokens));
    job.operands_have_usual_types ? load_as<Threads, true>(job, origin, thread)
                                  : load_as<Threads, false>(job, origin, thread);
  }

  [[nodiscard]] __device__ __forceinline__ OperandView view() const {
    return {scale_and_bias, scale_and_bias + Features};
  }

 private:
  template <int Threads, bool Usual>
  __device__ __forceinline__ void load_as(const Job& job, Origin origin, int thread) {
    const Epilogue& e = job.epilogue;
    fill<Features, Threads, Usual>(scale_and_bias, thread, [&](int i) {
      const int row = row_of(job, origin, i);
      const bool exists = row < static_cast<int>(job.weight.rows);
      return float2{e.alpha * operand_or<Usual>(1, e.feature_scale, exists, origin.batch, 0, row),
                    operand_or<Usual>(0, e.bias, exists && e.bias.row_stride == 0, origin.batch, 0, row)};
    });
    if (!job.has_token_operands) return;
    // In a small tile, other warps than those above get these.
    fill<Tokens, Threads, Usual>(scale_and_bias + Features, Threads - 1 - thread, [&](int i) {
      const int token = origin.token + i;
      const bool exists = token < origin.token_end, has_bias = e.bias.row_stride != 0 && e.bias.col_stride == 0;
      return float2{operand_or<Usual>(1, e.token_scale, exists, origin.batch, token, 0),
                    operand_or<Usual>(0, e.bias, exists && has_bias, origin.batch, token, 0)};
    });
  }

  /// Sets to[i] to pair_of(i) for each i below `Count`. A lone warp is slow unless it has several on their way.
  template <int Count, int Threads, bool Overlaps, class PairOf>
  __device__ __forceinline__ static void fill(float2* to, int thread, PairOf pair_of) {
    constexpr int at_once = Overlaps ? std::min(4, ceil_div(Count, Threads)) : 1;
#pragma unroll 1
    for (int first = thread; first < Count; first += at_once * Threads) {
      float2 pairs[at_once];
#pragma unroll
      for (int j = 0; j < at_once; ++j) pairs[j] = pair_of(first + j * Threads);
#pragma unroll
      for (int j = 0; j < at_once; ++j) {
        if (first + j * Threads < Count) to[first + j * Threads] = pairs[j];
      }
    }
  }

  /// The second half of a gated tile is `up`.
  __device__ __forceinline__ static int row_of(const Job& job, Origin origin, int i) {
    return origin.feature + i + (i >= Features / 2 ? job.second_half<Features / 2>() - Features / 2 : 0);
  }
};

}  // namespace spmul::cuda
