// The order in which blocks, or clusters of them, visit the output's tiles.
#pragma once

#include <cmath>

#include "core/error.hpp"
#include "core/product.hpp"

namespace spmul::cuda {

/// Where a tile starts.
struct Origin {
  int batch, feature, token;
};

/// A step is one cluster's tiles. Steps sweep all the tokens for one group of features before they start the next, so
/// the steps in flight form a compact patch whose operands stay in L2.
class Schedule {
 public:
  /// `blocks_at_once` is how many tiles the card works on together.
  Schedule(const Product& product, const Config& config, int blocks_at_once)
      : step_features_(config.tile_features * config.cluster_features),
        step_tokens_(config.tile_tokens * config.cluster_tokens),
        feature_steps_(ceil_div<std::int64_t>(product.features(), step_features_)),
        token_steps_(ceil_div<std::int64_t>(product.tokens(), step_tokens_)) {
    const std::int64_t steps = product.batches() * feature_steps_ * token_steps_;
    require(steps * config.cluster_features * config.cluster_tokens * config.split <= most_blocks, "out has ", steps,
            " tiles, more than one launch can hold; multiply fewer batches at a time");
    steps_ = static_cast<int>(steps);
    // The patch reads least when it takes as many bytes of weight as of x, and a feature has 9/16 of a token's.
    const double best_features = std::sqrt(16.0 / 9 * blocks_at_once * config.tile_features * config.tile_tokens);
    const auto groups = std::max<std::int64_t>(std::lround(static_cast<double>(product.features()) / best_features), 1);
    group_steps_ = ceil_div<std::int64_t>(feature_steps_, groups);
  }

  [[nodiscard]] SPMUL_HOST_DEVICE int steps() const { return steps_; }

  /// The first tile of a step. The cluster's others may lie outside the output.
  [[nodiscard]] SPMUL_HOST_DEVICE Origin origin(std::uint32_t step) const {
    const std::uint32_t batch = step / (feature_steps_ * token_steps_);
    step -= batch * feature_steps_ * token_steps_;
    const std::uint32_t first = step / (group_steps_ * token_steps_) * group_steps_;
    step -= first * token_steps_;
    const std::uint32_t width = feature_steps_ - first < group_steps_ ? feature_steps_ - first : group_steps_;
    return {static_cast<int>(batch), static_cast<int>((first + step % width) * step_features_),
            static_cast<int>(step / width * step_tokens_)};
  }

 private:
  /// Leaves a persistent block room to count past the end.
  static constexpr std::int64_t most_blocks = (std::int64_t{1} << 31) - 65536;

  std::uint32_t step_features_, step_tokens_;
  std::uint32_t feature_steps_, token_steps_;
  std::uint32_t group_steps_ = 1;
  int steps_ = 0;
};

}  // namespace spmul::cuda
