// The epilogue for any output and any terms. A kernel leaves a tile's raw sums in shared memory, and finish_staged
// writes them along the output's contiguous axis.
#pragma once

#include "cuda/structured/activation.cuh"
#include "cuda/structured/terms.cuh"

namespace spmul::cuda {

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
  for (int i = 0; i < 4; ++i) values[i] = ptx::to_float(bits[i], job.sums_are_integers);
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

/// Writes the first `features` of a StagedTile. With several `Parts`, they are fp32 and follow one another. A thread
/// takes a quad in every few lines, and the team has at least 128.
template <int Features, int Tokens, int Parts = 1>
__device__ __forceinline__ void finish_staged(const Job& job, TermsView terms, Origin origin, Team team,
                                              const std::uint32_t* words, int features = Features) {
  const StagedTile<Features, Tokens> staged(job);
  const bool along_tokens = job.tokens_contiguous_in_out;
  features = min(features, static_cast<int>(job.features()) - origin.feature);
  const int tokens = min(Tokens, static_cast<int>(job.tokens()) - origin.token);
  const int lines = along_tokens ? features : tokens, columns = along_tokens ? tokens : features;
  const int shift = 32 - __clz(max(columns - 1, 0) / 4);  // A line takes a power of two of threads.
  const int column = team.rank % (1U << shift) * 4;
#pragma unroll 1
  for (int line = team.rank >> shift; line < lines && column < columns; line += team.size >> shift) {
    const int feature = along_tokens ? line : column, token = along_tokens ? column : line;
    std::uint32_t bits[4];
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const uint4 loaded = *reinterpret_cast<const uint4*>(words + part * staged.words + staged.word(feature, token));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t term = (&loaded.x)[i];
        bits[i] = part == 0 ? term : __float_as_uint(__uint_as_float(bits[i]) + __uint_as_float(term));
      }
    }
    const detail::Quad quad{origin.feature + feature, origin.token + token, columns - column, along_tokens};
    detail::apply_epilogue(job, terms.from(feature, token), origin.batch, quad, bits);
    switch (size_of(job.out.type)) {
      case 1: detail::store_quad<std::uint8_t>(job, origin.batch, quad, bits); break;
      case 2: detail::store_quad<std::uint16_t>(job, origin.batch, quad, bits); break;
      default: detail::store_quad<std::uint32_t>(job, origin.batch, quad, bits); break;
    }
  }
}

}  // namespace spmul::cuda
