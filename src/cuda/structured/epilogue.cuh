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

/// load(part, quad) gives a part's share of one of the quads. Loads are started four parts at a time, since those from
/// another block take some hundreds of cycles.
template <int MostParts, int Count, class Load>
__device__ __forceinline__ void add_parts(const Job& job, int parts, Load load, std::uint32_t (&sums)[Count]) {
  constexpr int at_once = std::min(MostParts, 4), quads = Count / 4;
#pragma unroll
  for (std::uint32_t& sum : sums) sum = 0;
#pragma unroll 1
  for (int first = 0; first < parts; first += at_once) {
    uint4 loaded[at_once][quads];
#pragma unroll
    for (int i = 0; i < at_once * quads; ++i) {
      loaded[i / quads][i % quads] = first + i / quads < parts ? load(first + i / quads, i % quads) : uint4{};
    }
    const auto add_up = [&]<class Number>(Number) {
#pragma unroll
      for (int i = 0; i < at_once * Count; ++i) {
        const std::uint32_t term = (&loaded[i / Count][i % Count / 4].x)[i % 4];
        sums[i % Count] = bit_cast<std::uint32_t>(bit_cast<Number>(sums[i % Count]) + bit_cast<Number>(term));
      }
    };
    job.weight.type == Type::int8 ? add_up(0U) : add_up(0.0F);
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
  for (int i = 0; i < 4; ++i) values[i] = ptx::to_float(bits[i], job.weight.type == Type::int8);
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

/// The part of a tile that lies inside the output, as quads in the order of its memory.
template <int Features, int Tokens>
class Quads {
 public:
  __device__ __forceinline__ Quads(const Job& job, Origin origin)
      : along_tokens_(job.tokens_contiguous_in_out),
        features_(min(Features, static_cast<int>(job.features()) - origin.feature)),
        tokens_(min(Tokens, static_cast<int>(job.tokens()) - origin.token)) {}

  [[nodiscard]] __device__ __forceinline__ int size() const {
    return along_tokens_ ? features_ * (Tokens / 4) : tokens_ * (Features / 4);
  }

  /// Counted from the tile's corner. One outside the output has no elements, and lies at the corner.
  [[nodiscard]] __device__ __forceinline__ Quad operator[](unsigned index) const {
    const int feature = along_tokens_ ? index / (Tokens / 4) : index % (Features / 4) * 4;
    const int token = along_tokens_ ? index % (Tokens / 4) * 4 : index / (Features / 4);
    if (feature >= features_ || token >= tokens_) return {0, 0, 0, along_tokens_};
    return {feature, token, along_tokens_ ? tokens_ - token : features_ - feature, along_tokens_};
  }

 private:
  bool along_tokens_;
  int features_, tokens_;
};

/// A large tile takes several quads at a time, to hide the loads' latency and to share the branches.
template <int Features, int Tokens, int MostParts, class LoadPart>
__device__ __forceinline__ void finish_plainly(const Job& job, TermsView terms, Origin origin, Team team, int parts,
                                               LoadPart load_part) {
  constexpr int count = std::clamp(Features * Tokens / 4096, 1, 4);
  const StagedTile<Features, Tokens> staged(job);
  const Quads<Features, Tokens> all(job, origin);
  auto* corner = &job.out.at<std::uint16_t>(origin.batch, origin.token, origin.feature);
#pragma unroll 1
  for (int first = team.rank; first < all.size(); first += count * team.size) {
    Quad quads[count];
#pragma unroll
    for (int i = 0; i < count; ++i) quads[i] = all[first + i * team.size];
    std::uint32_t sums[4 * count], pairs[2 * count];
    add_parts<MostParts>(
        job, parts, [&](int part, int i) { return load_part(part, staged.word(quads[i].feature, quads[i].token)); },
        sums);
    float values[4 * count];
#pragma unroll
    for (int i = 0; i < 4 * count; ++i) values[i] = ptx::to_float(sums[i], job.weight.type == Type::int8);
    if (job.has_terms) {
#pragma unroll
      for (int i = 0; i < 4 * count; ++i) {
        values[i] = TermsView::apply(values[i], terms.by_feature[quads[i / 4].feature_at(i % 4)],
                                     terms.by_token[quads[i / 4].token_at(i % 4)]);
      }
      activate_fast(job.epilogue.activation, values);
    }
#pragma unroll
    for (int i = 0; i < 2 * count; ++i)
      pairs[i] = ptx::round_pair(values[2 * i], values[2 * i + 1], job.out.type == Type::bf16);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      auto* to = reinterpret_cast<uint2*>(corner + job.out.offset(0, quads[i].token, quads[i].feature));
      if (quads[i].count > 0) *to = {pairs[2 * i], pairs[2 * i + 1]};
    }
  }
}

template <int Features, int Tokens, int MostParts, class LoadPart>
__device__ __forceinline__ void finish_generally(const Job& job, TermsView terms, Origin origin, Team team, int parts,
                                                 LoadPart load_part) {
  const StagedTile<Features, Tokens> staged(job);
  const Quads<Features, Tokens> all(job, origin);
#pragma unroll 1
  for (int index = team.rank; index < all.size(); index += team.size) {
    const Quad in_tile = all[index];
    if (in_tile.count == 0) continue;
    const Quad quad{origin.feature + in_tile.feature, origin.token + in_tile.token, in_tile.count,
                    in_tile.along_tokens};
    std::uint32_t bits[4];
    add_parts<MostParts>(
        job, parts, [&](int part, int) { return load_part(part, staged.word(in_tile.feature, in_tile.token)); }, bits);
    apply_epilogue(job, {terms.by_feature + in_tile.feature, terms.by_token + in_tile.token}, origin.batch, quad, bits);
    switch (size_of(job.out.type)) {
      case 1: store_quad<std::uint8_t>(job, origin.batch, quad, bits); break;
      case 2: store_quad<std::uint16_t>(job, origin.batch, quad, bits); break;
      default: store_quad<std::uint32_t>(job, origin.batch, quad, bits); break;
    }
  }
}

}  // namespace detail

/// load_part(part, word) gives four words of that part's StagedTile.
template <int Features, int Tokens, int MostParts, class LoadPart>
__device__ __forceinline__ void finish_tile(const Job& job, TermsView terms, Origin origin, Team team, int parts,
                                            LoadPart load_part) {
  if (job.is_plain) {
    detail::finish_plainly<Features, Tokens, MostParts>(job, terms, origin, team, parts, load_part);
  } else {
    detail::finish_generally<Features, Tokens, MostParts>(job, terms, origin, team, parts, load_part);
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
