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

/// A scale or a bias on its way from memory. For the usual types nothing branches, so one does not wait for another.
class Operand {
 public:
  __device__ __forceinline__ Operand(const View& view, bool is_wanted, int batch, int token, int row)
      : type_(view.type), exists_(is_wanted && view.is_present()) {
    const std::int64_t index = view.offset(batch, token, row);
    const bool is_half = type_ == Type::bf16 || type_ == Type::fp16;
    half_ = ptx::load_if<2>(exists_ && is_half, static_cast<const std::uint16_t*>(view.data) + index);
    whole_ =
        __uint_as_float(ptx::load_if<4>(exists_ && type_ == Type::fp32, static_cast<const float*>(view.data) + index));
    if (exists_ && !is_half && type_ != Type::fp32) [[unlikely]]
      whole_ = load_real<float>(view.data, type_, index);
  }

  [[nodiscard]] __device__ __forceinline__ float value_or(float absent) const {
    const float widened = ptx::widen_half(half_, type_ == Type::bf16);
    return !exists_ ? absent : (type_ == Type::bf16 || type_ == Type::fp16 ? widened : whole_);
  }

 private:
  Type type_;
  bool exists_;
  std::uint16_t half_;
  float whole_;
};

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

  /// `threads` threads call this, and `thread` counts them.
  __device__ __forceinline__ void load(const Job& job, Origin origin, int thread, int threads) {
    static_assert(sizeof(TileOperands) == operand_bytes(Features, Tokens));
    const Epilogue& e = job.epilogue;
#pragma unroll 1
    for (int i = thread; i < Features + (job.has_token_operands ? Tokens : 0); i += threads) {
      const bool is_feature = i < Features;
      const int row = is_feature ? row_of(job, origin, i) : 0, token = is_feature ? 0 : origin.token + i - Features;
      const View& scale = is_feature ? e.feature_scale : e.token_scale;
      const bool owns_bias = is_feature ? e.bias.row_stride == 0 : e.bias.row_stride != 0 && e.bias.col_stride == 0;
      const bool exists = row < job.weight.rows && token < origin.token_end;
      const Operand own_scale(scale, exists, origin.batch, token, row),
          own_bias(e.bias, exists && owns_bias, origin.batch, token, row);
      scale_and_bias[i] = {(is_feature ? e.alpha : 1) * own_scale.value_or(1), own_bias.value_or(0)};
    }
  }

  [[nodiscard]] __device__ __forceinline__ OperandView view() const {
    return {scale_and_bias, scale_and_bias + Features};
  }

 private:
  /// The second half of a gated tile is `up`.
  __device__ __forceinline__ static int row_of(const Job& job, Origin origin, int i) {
    return origin.feature + i + (i >= Features / 2 ? job.second_half<Features / 2>() - Features / 2 : 0);
  }
};

}  // namespace spmul::cuda
