// A 2:4 product in the one form that back ends see, and the ways of running it.
#pragma once

#include <optional>

#include "core/structured/epilogue.hpp"
#include "core/structured/formats/format.hpp"

namespace spmul {

/// out[b, token, feature] = epilogue(sum over k of x[b, token, k] * weight[b, feature, k]).
/// Sums are int32 for int8 and fp32 otherwise. The epilogue works in fp32, but in fp64 for an int32 output, which must
/// stay exact beyond 2^24. `out` is not empty; k may be.
struct Product {
  PackedView weight;
  View x, out;
  Epilogue epilogue;
  bool fast = false;

  [[nodiscard]] constexpr std::int64_t batches() const { return out.batches; }
  [[nodiscard]] constexpr std::int64_t tokens() const { return out.rows; }
  [[nodiscard]] constexpr std::int64_t features() const { return out.cols; }

  /// The same product for some of its tokens.
  [[nodiscard]] Product for_tokens(std::int64_t first, std::int64_t count) const {
    Product part = *this;
    Epilogue& e = part.epilogue;
    for (View* view : {&part.x, &part.out, &e.token_scale, &e.bias, &e.c, &e.beta_scale}) {
      if (!view->is_present()) continue;
      view->data = static_cast<std::byte*>(view->data) + first * view->row_stride * size_of(view->type);
      view->rows = count;
    }
    return part;
  }
};

/// Plans store these numbers, so a new family goes at the end.
enum class Family : std::int32_t { cpu, narrow, wide, mma, fp32 };

/// One way to run a product.
struct Config {
  Family family = Family::cpu;
  std::int32_t tile_features = 0, tile_tokens = 0;
  std::int32_t split = 1;   ///< Split-k: how many blocks share a tile.
  std::int32_t stages = 0;  ///< The depth of the pipeline.
  /// A cluster's tiles along each axis, which fetch what they have in common once.
  std::int32_t cluster_features = 1, cluster_tokens = 1;

  [[nodiscard]] constexpr int cluster_size() const { return cluster_features * cluster_tokens * split; }
  bool operator==(const Config&) const = default;
};

/// What the caller asked for, beyond the result.
struct Request {
  Kernel kernel = Kernel::automatic;
  std::optional<Config> config;  ///< From a plan of this release and card. It may still not suit the product.
};

}  // namespace spmul
