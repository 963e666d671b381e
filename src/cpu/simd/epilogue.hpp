// From a tile's sums to the output, a vector at a time along whichever axis the output is contiguous in.
#pragma once

#include "cpu/simd/activation.hpp"

namespace spmul::cpu::SPMUL_TARGET {

/// Up to `lanes` runs of outputs side by side, each of up to a vector. Each operand's type and strides are looked at
/// once for all of them.
struct Patch {
  std::int64_t batch, token, feature;
  int runs, length;
  bool is_along_tokens;

  template <class T>
  [[nodiscard]] T* corner(const View& view) const {
    return &view.at<T>(batch, token, feature);
  }
  [[nodiscard]] std::int64_t along(const View& view) const {
    return is_along_tokens ? view.row_stride : view.col_stride;
  }
  [[nodiscard]] std::int64_t across(const View& view) const {
    return is_along_tokens ? view.col_stride : view.row_stride;
  }
};

using Square = Floats[lanes];

inline Floats read_run(const View& view, std::int64_t start, std::int64_t step, int length) {
  if (step == 0) return splat(load_real<float>(view.data, view.type, start));
  if (step == 1 && length == lanes) {
    switch (view.type) {
      case Type::fp32: return load_floats(static_cast<const float*>(view.data) + start);
      case Type::bf16: return load_floats(static_cast<const Bf16*>(view.data) + start);
      case Type::fp16: return load_floats(static_cast<const Fp16*>(view.data) + start);
      case Type::int32: return to_floats(load<Words>(static_cast<const std::int32_t*>(view.data) + start));
      default: break;
    }
  }
  float values[lanes]{};
  for (int i = 0; i < length; ++i) values[i] = load_real<float>(view.data, view.type, start + i * step);
  return load<Floats>(values);
}

[[gnu::noinline]] inline void read(const View& view, const Patch patch, Square& values) {
  const std::int64_t start = view.offset(patch.batch, patch.token, patch.feature), across = patch.across(view);
  Floats run{};
  for (int i = 0; i < patch.runs; ++i) {
    if (i == 0 || across != 0) run = read_run(view, start + i * across, patch.along(view), patch.length);
    values[i] = run;
  }
}

template <class T>
void write_as(const View& out, const Patch patch, const Square& values) {
  T* corner = patch.corner<T>(out);
  const std::int64_t along = patch.along(out), across = patch.across(out);
  const bool is_whole = along == 1 && patch.length == lanes;
  for (int i = 0; i < patch.runs; ++i) {
    T narrowed[lanes];
    store_floats(is_whole ? corner + i * across : narrowed, values[i]);
    for (int j = 0; !is_whole && j < patch.length; ++j) corner[i * across + j * along] = narrowed[j];
  }
}

inline void write(const View& out, const Patch& patch, const Square& values) {
  switch (out.type) {
    case Type::int8: return write_as<std::int8_t>(out, patch, values);
    case Type::fp8_e4m3: return write_as<Fp8E4M3>(out, patch, values);
    case Type::fp8_e5m2: return write_as<Fp8E5M2>(out, patch, values);
    case Type::fp16: return write_as<Fp16>(out, patch, values);
    case Type::bf16: return write_as<Bf16>(out, patch, values);
    default: return write_as<float>(out, patch, values);
  }
}

[[gnu::noinline]] inline void find_z(const Product& product, const Patch patch, const Words* sums, Square& z) {
  const Epilogue& epilogue = product.epilogue;
  const auto scale_by = [&](float number, std::initializer_list<const View*> views, Square& scales) {
    std::fill_n(scales, patch.runs, splat(number));
    for (const View* view : views) {
      if (!view->is_present()) continue;
      Square factors;
      read(*view, patch, factors);
      for (int i = 0; i < patch.runs; ++i) scales[i] *= factors[i];
    }
  };
  scale_by(epilogue.alpha, {&epilogue.feature_scale, &epilogue.token_scale}, z);
  const bool is_integer = product.weight.type == Type::int8;
  for (int i = 0; i < patch.runs; ++i) z[i] *= is_integer ? to_floats(sums[i]) : as_floats(sums[i]);
  Square terms;
  if (epilogue.c.is_present()) {
    Square scales;
    scale_by(epilogue.beta, {&epilogue.beta_scale}, scales);
    read(epilogue.c, patch, terms);
    for (int i = 0; i < patch.runs; ++i) z[i] = scales[i] != 0 ? multiply_add(scales[i], terms[i], z[i]) : z[i];
  }
  if (epilogue.bias.is_present()) {
    read(epilogue.bias, patch, terms);
    for (int i = 0; i < patch.runs; ++i) z[i] += terms[i];
  }
}

/// An int32 output must stay exact beyond 2^24, so its epilogue works in fp64.
inline void finish_int32(const Product& product, const Patch patch, const Words* sums, const Words* up_sums) {
  auto* corner = patch.corner<std::int32_t>(product.out);
  const std::int64_t along = patch.along(product.out), across = patch.across(product.out);
  const bool is_trivial = product.epilogue.is_trivial();
  for (int i = 0; i < patch.runs; ++i) {
    if (is_trivial && along == 1 && patch.length == lanes) {
      store(corner + i * across, sums[i]);
      continue;
    }
    for (int j = 0; j < patch.length; ++j) {
      const auto sum = static_cast<std::int32_t>(sums[i][j]), up_sum = static_cast<std::int32_t>(up_sums[i][j]);
      const std::int64_t token = patch.token + (patch.is_along_tokens ? j : i);
      const std::int64_t feature = patch.feature + (patch.is_along_tokens ? i : j);
      corner[i * across + j * along] =
          is_trivial ? sum
                     : narrow<std::int32_t>(product.epilogue.apply<double>(sum, up_sum, patch.batch, token, feature));
    }
  }
}

[[gnu::noinline]] inline void finish_patch(const Product& product, const Patch patch, const Words* sums,
                                           const Words* up_sums) {
  if (product.out.type == Type::int32) return finish_int32(product, patch, sums, up_sums);
  const Epilogue& epilogue = product.epilogue;
  Square values, others;
  find_z(product, patch, sums, values);
  for (int i = 0; i < patch.runs; ++i) values[i] = activate(epilogue.activation, values[i]);
  if (epilogue.is_gated()) {
    Patch up = patch;
    up.feature += epilogue.up_rows;
    find_z(product, up, up_sums, others);
    for (int i = 0; i < patch.runs; ++i) values[i] *= others[i];
  }
  if (epilogue.residual.is_present()) {
    read(epilogue.residual, patch, others);
    for (int i = 0; i < patch.runs; ++i)
      values[i] = epilogue.residual_is_factor ? values[i] * others[i] : values[i] + others[i];
  }
  write(product.out, patch, values);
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
        const auto [runs, length] = writes_along_tokens ? std::pair(features, tokens) : std::pair(tokens, features);
        finish_patch(
            product,
            {tile.batch, tile.first_token + token, tile.first_feature + feature, runs, length, writes_along_tokens},
            square, is_gated ? up_square : square);
      }
    }
  }

  alignas(64) std::uint32_t sums_[Tile::most_sums + lanes];  ///< The rows of `up` may start inside a vector.
  Tile tile_;
  bool is_along_tokens_;
  int stride_;
};

}  // namespace spmul::cpu::SPMUL_TARGET
