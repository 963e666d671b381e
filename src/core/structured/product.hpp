// A 2:4 product in the one form that back ends see, and the ways of running it.
#pragma once

#include <optional>
#include <span>

#include "core/structured/epilogue.hpp"
#include "core/structured/formats/format.hpp"

namespace spmul {

/// out[b, token, feature] = epilogue(sum over k of x[b, token, k] * weight[b, feature, k]).
/// Sums are int32 for int8 and fp32 otherwise. The epilogue works in fp32, but in fp64 for an int32 output, which must
/// stay exact beyond 2^24. `out` is not empty; k may be.
///
/// In a grouped product, the batches of x and of the output are all one matrix, and each takes only its group's tokens.
struct Product {
  PackedView weight;
  View x, out;
  Epilogue epilogue;
  bool fast = false;
  View ends{};  ///< A grouped product has the token at which each group ends. A GPU's have not been checked.

  [[nodiscard]] constexpr std::int64_t batches() const { return out.batches; }
  [[nodiscard]] constexpr std::int64_t tokens() const { return out.rows; }
  [[nodiscard]] constexpr std::int64_t features() const { return out.cols; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_grouped() const { return ends.is_present(); }

  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t end_of(std::int64_t group) const {
    return ends.type == Type::int32 ? ends.at<std::int32_t>(0, 0, group) : ends.at<std::int64_t>(0, 0, group);
  }

  /// The same product for some of its tokens.
  [[nodiscard]] Product for_tokens(std::int64_t first, std::int64_t count) const {
    Product part = *this;
    part.for_each_view([&](View& view) {
      view.data = view.address(0, first, 0);
      view.rows = count;
    });
    return part;
  }

  /// The plain product of one group, whose end is in the host's memory.
  [[nodiscard]] Product for_group(std::int64_t group) const {
    const std::int64_t first = group == 0 ? 0 : end_of(group - 1);
    Product part = for_tokens(first, end_of(group) - first);
    part.for_each_view([&](View& view) {
      view.data = view.address(group, 0, 0);
      view.batches = 1;
    });
    part.weight.data += group * weight.batch_bytes;
    part.weight.batches = 1;
    part.ends = {};
    return part;
  }

 private:
  template <class Visit>
  void for_each_view(Visit visit) {
    Epilogue& e = epilogue;
    for (View* view : {&x, &out, &e.feature_scale, &e.token_scale, &e.bias, &e.c, &e.beta_scale, &e.residual}) {
      if (view->is_present()) visit(*view);
    }
  }
};

/// Plans store these numbers, so a new family goes at the end.
enum class Family : std::int32_t { cpu, narrow, wide, mma, fp32, ping_pong };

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
  std::span<std::byte> workspace{};
};

}  // namespace spmul
