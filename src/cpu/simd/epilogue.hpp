// From a tile's sums to the output, a vector at a time along whichever axis the output is contiguous in.
#pragma once

#include "cpu/simd/activation.hpp"

namespace spmul::cpu::SPMUL_TARGET {

/// Up to a vector of neighbouring outputs.
struct Span {
  std::int64_t batch, token, feature;
  int count;
  bool is_along_tokens;

  [[nodiscard]] std::int64_t start(const View& view) const { return view.offset(batch, token, feature); }
  [[nodiscard]] std::int64_t step(const View& view) const {
    return is_along_tokens ? view.row_stride : view.col_stride;
  }
};

inline Floats read(const View& view, const Span& span) {
  const std::int64_t start = span.start(view), step = span.step(view);
  if (step == 0) return splat(load_real<float>(view.data, view.type, start));
  if (step == 1 && span.count == lanes) {
    switch (view.type) {
      case Type::fp32: return load_floats(static_cast<const float*>(view.data) + start);
      case Type::bf16: return load_floats(static_cast<const Bf16*>(view.data) + start);
      case Type::fp16: return load_floats(static_cast<const Fp16*>(view.data) + start);
      case Type::int32: return to_floats(load<Words>(static_cast<const std::int32_t*>(view.data) + start));
      default: break;
    }
  }
  float values[lanes]{};
  for (int i = 0; i < span.count; ++i) values[i] = load_real<float>(view.data, view.type, start + i * step);
  return load<Floats>(values);
}

template <class T>
void write_as(const View& out, const Span& span, Floats values) {
  T* start = static_cast<T*>(out.data) + span.start(out);
  const std::int64_t step = span.step(out);
  if (step == 1 && span.count == lanes) return store_floats(start, values);
  T narrowed[lanes];
  store_floats(narrowed, values);
  for (int i = 0; i < span.count; ++i) start[i * step] = narrowed[i];
}

inline void write(const View& out, const Span& span, Floats values) {
  switch (out.type) {
    case Type::int8: return write_as<std::int8_t>(out, span, values);
    case Type::fp8_e4m3: return write_as<Fp8E4M3>(out, span, values);
    case Type::fp8_e5m2: return write_as<Fp8E5M2>(out, span, values);
    case Type::fp16: return write_as<Fp16>(out, span, values);
    case Type::bf16: return write_as<Bf16>(out, span, values);
    default: return write_as<float>(out, span, values);
  }
}

inline Floats z_of(const Product& product, const Span& span, Words bits) {
  const Epilogue& epilogue = product.epilogue;
  const Floats sums = product.weight.type == Type::int8 ? to_floats(bits) : as_floats(bits);
  Floats scale = splat(epilogue.alpha);
  if (epilogue.feature_scale.is_present()) scale *= read(epilogue.feature_scale, span);
  if (epilogue.token_scale.is_present()) scale *= read(epilogue.token_scale, span);
  Floats value = scale * sums;
  if (epilogue.c.is_present()) {
    Floats c_scale = splat(epilogue.beta);
    if (epilogue.beta_scale.is_present()) c_scale *= read(epilogue.beta_scale, span);
    value = c_scale != 0 ? multiply_add(c_scale, read(epilogue.c, span), value) : value;
  }
  if (epilogue.bias.is_present()) value += read(epilogue.bias, span);
  return value;
}

/// An int32 output must stay exact beyond 2^24, so its epilogue works in fp64.
inline void finish_int32(const Product& product, const Span& span, Words sums, Words up_sums) {
  std::int32_t* out = static_cast<std::int32_t*>(product.out.data) + span.start(product.out);
  const std::int64_t step = span.step(product.out);
  const bool is_trivial = product.epilogue.is_trivial();
  if (is_trivial && step == 1 && span.count == lanes) return store(out, sums);
  for (int i = 0; i < span.count; ++i) {
    const auto sum = static_cast<std::int32_t>(sums[i]), up_sum = static_cast<std::int32_t>(up_sums[i]);
    const std::int64_t token = span.token + (span.is_along_tokens ? i : 0);
    const std::int64_t feature = span.feature + (span.is_along_tokens ? 0 : i);
    out[i * step] = is_trivial
                        ? sum
                        : narrow<std::int32_t>(product.epilogue.apply<double>(sum, up_sum, span.batch, token, feature));
  }
}

[[gnu::noinline]] inline void finish_span(const Product& product, const Span& span, Words sums, Words up_sums) {
  if (product.out.type == Type::int32) return finish_int32(product, span, sums, up_sums);
  const Epilogue& epilogue = product.epilogue;
  Floats values = activate(epilogue.activation, z_of(product, span, sums));
  if (epilogue.is_gated()) {
    Span up = span;
    up.feature += epilogue.up_rows;
    values *= z_of(product, up, up_sums);
  }
  if (epilogue.residual.is_present()) values += read(epilogue.residual, span);
  write(product.out, span, values);
}

/// A tile's running sums: int32 for an int8 weight, and else the bits of floats.
class Sums {
 public:
  enum class Along { features, tokens };

  Sums(const Tile& tile, Along axis)
      : tile_(tile),
        is_along_tokens_(axis == Along::tokens),
        stride_(is_along_tokens_ ? round_up(tile.tokens, lanes) : round_up(tile.features, Window::rows)) {
    std::fill_n(sums_, size() + lanes, 0);
  }

  /// The distance between neighbours on the axis that is not contiguous.
  [[nodiscard]] int stride() const { return stride_; }

  std::uint32_t* at(int token, int feature) {
    return sums_ + (is_along_tokens_ ? feature * stride_ + token : token * stride_ + feature);
  }

  [[gnu::noinline]] void finish(const Product& product) {
    GateSums* gate = tile_.gate;
    if (gate == nullptr) return write_out(product, tile_, {sums_, stride_}, {});
    if (gate->stride == 0) {
      std::copy_n(sums_, size(), gate->sums);
      gate->stride = stride_;
      gate->tile = tile_;
      return;
    }
    write_out(product, gate->tile, {gate->sums, gate->stride}, {at(0, tile_.features - gate->tile.features), stride_});
  }

 private:
  struct Runs {
    const std::uint32_t* first = nullptr;
    int stride = 0;
  };

  [[nodiscard]] int size() const {
    return stride_ * (is_along_tokens_ ? round_up(tile_.features, Window::rows) : tile_.tokens);
  }

  /// Applies the epilogue and writes the output, a square at a time, transposed if the output runs the other way.
  void write_out(const Product& product, const Tile& tile, Runs sums, Runs up_sums) const {
    const bool writes_along_tokens = product.out.row_stride == 1 && tile.tokens > 1;
    for (int token = 0; token < tile.tokens; token += lanes) {
      for (int feature = 0; feature < tile.features; feature += lanes) {
        const int tokens = std::min(lanes, tile.tokens - token), features = std::min(lanes, tile.features - feature);
        const auto load_square = [&](Runs from, Words(&square)[lanes]) {
          const int runs = is_along_tokens_ ? features : tokens;
          const std::uint32_t* corner =
              from.first + (is_along_tokens_ ? feature * from.stride + token : token * from.stride + feature);
          for (int i = 0; i < lanes; ++i) square[i] = i < runs ? load<Words>(corner + i * from.stride) : Words{};
          if (writes_along_tokens != is_along_tokens_) transpose(square);
        };
        Words square[lanes], up_square[lanes];
        const bool is_gated = up_sums.first != nullptr;
        load_square(sums, square);
        if (is_gated) load_square(up_sums, up_square);
        Span span{tile.batch, tile.first_token + token, tile.first_feature + feature,
                  writes_along_tokens ? tokens : features, writes_along_tokens};
        for (int i = 0; i < (writes_along_tokens ? features : tokens); ++i) {
          finish_span(product, span, square[i], is_gated ? up_square[i] : Words{});
          ++(writes_along_tokens ? span.feature : span.token);
        }
      }
    }
  }

  alignas(64) std::uint32_t sums_[Tile::most_sums + lanes];  ///< The rows of `up` may start inside a vector.
  Tile tile_;
  bool is_along_tokens_;
  int stride_;
};

}  // namespace spmul::cpu::SPMUL_TARGET
