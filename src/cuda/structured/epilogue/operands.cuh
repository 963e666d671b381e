// The scales and biases of a tile's epilogue.
#pragma once

#include "cuda/structured/dispatch/tiles.hpp"
#include "cuda/structured/job.hpp"
#include "cuda/structured/scheduler/batched.hpp"

namespace spmul::cuda {

/// Some of a block's threads, and this one's place among them.
struct Team {
  int rank, size;
};

/// The scales and biases of a tile, from some corner on. alpha is part of the features' scales.
struct TermsView {
  const float2 *by_feature, *by_token;

  [[nodiscard]] __device__ __forceinline__ TermsView from(int feature, int token) const {
    return {by_feature + feature, by_token + token};
  }

  [[nodiscard]] __device__ __forceinline__ static float apply(float sum, float2 feature) {
    return sum * feature.x + feature.y;
  }
  [[nodiscard]] __device__ __forceinline__ static float apply(float sum, float2 feature, float2 token) {
    return apply(sum * token.x, feature) + token.y;
  }
};

/// Fetched before the tile has been multiplied, so that the epilogue does not wait for memory.
template <int Features, int Tokens>
struct alignas(16) Terms {
  float2 scale_and_bias[Features + Tokens];

  __device__ __forceinline__ void load(const Job& job, Origin origin, Team team) {
    static_assert(sizeof(Terms) == term_bytes(Features, Tokens));
    const Epilogue& e = job.epilogue;
#pragma unroll 1
    for (int i = team.rank; i < Features + Tokens; i += team.size) {
      const bool is_feature = i < Features;
      const int feature = is_feature ? origin.feature + i : 0, token = is_feature ? 0 : origin.token + i - Features;
      const View& scale = is_feature ? e.feature_scale : e.token_scale;
      const bool owns_bias = is_feature ? e.bias.row_stride == 0 : e.bias.row_stride != 0 && e.bias.col_stride == 0;
      float2 term{is_feature ? e.alpha : 1, 0};
      if (feature < job.features() && token < job.tokens()) {
        if (scale.is_present()) term.x *= scale.load<float>(origin.batch, token, feature);
        if (e.bias.is_present() && owns_bias) term.y = e.bias.load<float>(origin.batch, token, feature);
      }
      scale_and_bias[i] = term;
    }
  }

  [[nodiscard]] __device__ __forceinline__ TermsView view() const {
    return {scale_and_bias, scale_and_bias + Features};
  }
};

}  // namespace spmul::cuda
