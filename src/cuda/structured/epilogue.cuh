// The epilogue of every kernel. A kernel leaves a tile's raw sums in shared memory, in one part for each share of k.
// finish_tile adds the parts in a fixed order, applies the epilogue and writes along the output's contiguous axis.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/activation.cuh"
#include "cuda/structured/job.hpp"
#include "cuda/structured/schedule.hpp"
#include "cuda/structured/tiles.hpp"

namespace spmul::cuda {

/// Some of a block's threads, or of a cluster's, and this one's place among them.
struct Team {
  int rank, size;
};

/// The scales and biases of a tile, from some corner on. alpha is part of the features' scales.
struct TermsView {
  const float2 *by_feature, *by_token;

  [[nodiscard]] __device__ __forceinline__ static float apply(float sum, float2 feature) {
    return sum * feature.x + feature.y;
  }
  [[nodiscard]] __device__ __forceinline__ static float apply(float sum, float2 feature, float2 token) {
    return apply(sum * token.x, feature) + token.y;
  }
};

/// Fetched while the tile is being multiplied, so that the epilogue does not wait for memory.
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

  [[nodiscard]] __device__ __forceinline__ TermsView from(int feature, int token) const {
    return {scale_and_bias + feature, scale_and_bias + Features + token};
  }
};

/// Where a tile's sums lie in shared memory: in lines along the output's contiguous axis.
template <int Features, int Tokens>
struct StagedTile {
  static constexpr int words = staged_sum_bytes(Features, Tokens) / 4;

  int feature_stride, token_stride;

  __device__ __forceinline__ explicit StagedTile(const Job& job)
      : feature_stride(job.tokens_contiguous_in_out ? Tokens + 4 : 1),
        token_stride(job.tokens_contiguous_in_out ? 1 : Features + 4) {}

  [[nodiscard]] __device__ __forceinline__ int word(int feature, int token) const {
    return feature * feature_stride + token * token_stride;
  }

  /// Stores a warp's fragment of 16 features by 8 tokens, as both sparse instructions leave it.
  __device__ __forceinline__ void store_fragment(std::uint32_t* tile, int feature, int token,
                                                 const std::uint32_t* sums) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    std::uint32_t* corner = tile + word(feature + lane / 4, token + lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) corner[word(i / 2 * 8, i % 2)] = sums[i];
  }
};

__device__ __forceinline__ float sum_as_float(const Job& job, std::uint32_t bits) {
  return job.weight.type == Type::int8 ? static_cast<float>(static_cast<std::int32_t>(bits)) : __uint_as_float(bits);
}

namespace detail {

/// Four neighbours along the output's contiguous axis, of which the first `count` exist.
struct Quad {
  int feature, token, count;
  bool along_tokens;

  [[nodiscard]] __device__ __forceinline__ int feature_at(int i) const { return feature + (along_tokens ? 0 : i); }
  [[nodiscard]] __device__ __forceinline__ int token_at(int i) const { return token + (along_tokens ? i : 0); }
};

/// A loop for bodies too long to unroll. Rotating the values spares them an index, which would put them in local
/// memory.
template <class T, class Function>
__device__ __forceinline__ void transform_rolled(T (&values)[4], int count, Function function) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const T result = i < count ? function(values[0], i) : values[0];
    values[0] = values[1];
    values[1] = values[2];
    values[2] = values[3];
    values[3] = result;
  }
}

template <int MostParts, class LoadPart>
__device__ __forceinline__ void add_parts(const Job& job, int parts, LoadPart load_part, std::uint32_t (&sums)[4]) {
  uint4 loaded[MostParts];
#pragma unroll
  for (int part = 0; part < MostParts; ++part) loaded[part] = part < parts ? load_part(part) : uint4{};
  const auto add_up = [&](auto add) {
    uint4 total = loaded[0];
#pragma unroll
    for (int part = 1; part < MostParts; ++part) {
      const uint4 next = loaded[part];
      total = {add(total.x, next.x), add(total.y, next.y), add(total.z, next.z), add(total.w, next.w)};
    }
    memcpy(sums, &total, sizeof(total));
  };
  if (job.weight.type == Type::int8) {
    add_up([](std::uint32_t a, std::uint32_t b) { return a + b; });
  } else {
    add_up([](std::uint32_t a, std::uint32_t b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); });
  }
}

template <class T>
__device__ __forceinline__ void narrow_all(const float (&values)[4], std::uint32_t (&bits)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = bit_cast<BitsOf<T>>(narrow<T>(values[i]));
}

/// Turns raw sums into the bits of the output's elements. `terms` starts at the quad.
__device__ __forceinline__ void apply_epilogue(const Job& job, TermsView terms, int batch, Quad quad,
                                               std::uint32_t (&bits)[4]) {
  const Epilogue& e = job.epilogue;
  if (job.out.type == Type::int32) {
    if (!job.has_terms) return;
    transform_rolled(bits, quad.count, [&](std::uint32_t sum, int i) -> std::uint32_t {
      return narrow<std::int32_t>(
          e.apply<double>(static_cast<std::int32_t>(sum), batch, quad.token_at(i), quad.feature_at(i)));
    });
    return;
  }

  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = sum_as_float(job, bits[i]);
  if (job.has_terms) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = TermsView::apply(values[i], terms.by_feature[quad.along_tokens ? 0 : i],
                                   terms.by_token[quad.along_tokens ? i : 0]);
    }
    if (job.has_element_terms) {
      transform_rolled(values, quad.count, [&](float value, int i) {
        const int token = quad.token_at(i), feature = quad.feature_at(i);
        if (e.c.is_present()) value += e.c_term<float>(batch, token, feature);
        if (e.bias.row_stride != 0 && e.bias.col_stride != 0) value += e.bias.load<float>(batch, token, feature);
        return value;
      });
    }
    if (job.out.type == Type::fp32 && e.activation.kind > Activation::relu) {
      transform_rolled(values, 4, [&](float value, int) { return activate(e.activation, value); });
    } else {
      activate_fast(e.activation, values);
    }
  }
  visit_weight_type(job.out.type, [&]<class T>() { narrow_all<T>(values, bits); });
}

template <class Bits>
__device__ __forceinline__ void store_quad(const Job& job, int batch, Quad quad, const std::uint32_t (&bits)[4]) {
  struct alignas(4 * sizeof(Bits)) Vector {
    Bits elements[4];
  } vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.elements[i] = static_cast<Bits>(bits[i]);
  Bits* first = &job.out.at<Bits>(batch, quad.token, quad.feature);
  if (job.out_takes_quads && quad.count >= 4) {
    *reinterpret_cast<Vector*>(first) = vector;
    return;
  }
  const std::int64_t stride = quad.along_tokens ? job.out.row_stride : job.out.col_stride;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < quad.count) first[i * stride] = vector.elements[i];
  }
}

}  // namespace detail

/// load_part(part, word) gives four words of that part's StagedTile.
template <int Features, int Tokens, int MostParts, class LoadPart>
__device__ __forceinline__ void finish_tile(const Job& job, TermsView terms, Origin origin, Team team, int parts,
                                            LoadPart load_part) {
  const StagedTile<Features, Tokens> staged(job);
  const bool along_tokens = job.tokens_contiguous_in_out;
  const int features = min(Features, static_cast<int>(job.features()) - origin.feature);
  const int tokens = min(Tokens, static_cast<int>(job.tokens()) - origin.token);
  const int end = along_tokens ? features * Tokens : tokens * Features;
#pragma unroll 1
  for (int element = 4 * team.rank; element < end; element += 4 * team.size) {
    const unsigned index = element;
    const int feature = along_tokens ? index / Tokens : index % Features;
    const int token = along_tokens ? index % Tokens : index / Features;
    const detail::Quad quad{origin.feature + feature, origin.token + token,
                            along_tokens ? tokens - token : features - feature, along_tokens};
    if (quad.count <= 0) continue;

    std::uint32_t bits[4];
    detail::add_parts<MostParts>(
        job, parts, [&](int part) { return load_part(part, staged.word(feature, token)); }, bits);
    detail::apply_epilogue(job, {terms.by_feature + feature, terms.by_token + token}, origin.batch, quad, bits);
    switch (size_of(job.out.type)) {
      case 1: detail::store_quad<std::uint8_t>(job, origin.batch, quad, bits); break;
      case 2: detail::store_quad<std::uint16_t>(job, origin.batch, quad, bits); break;
      default: detail::store_quad<std::uint32_t>(job, origin.batch, quad, bits); break;
    }
  }
}

/// For parts that lie one after another in this block's shared memory.
template <int Features, int Tokens, int Parts>
__device__ __forceinline__ void finish_local_tile(const Job& job, TermsView terms, Origin origin, Team team,
                                                  const std::uint32_t* parts) {
  finish_tile<Features, Tokens, Parts>(job, terms, origin, team, Parts, [&](int part, int word) {
    return *reinterpret_cast<const uint4*>(parts + part * StagedTile<Features, Tokens>::words + word);
  });
}

}  // namespace spmul::cuda
