// The order in which blocks, or clusters of them, visit the output's tiles.
#pragma once

#include <bit>
#include <cmath>

#include "core/error.hpp"
#include "core/structured/product.hpp"
#include "cuda/card.hpp"
#include "cuda/structured/tile.hpp"

namespace spmul::cuda {

/// Where a tile starts in the output, and where the tokens of its batch or group end.
struct Origin {
  int batch, feature, token, token_end;

  [[nodiscard]] constexpr Origin moved(int features, int tokens) const {
    return {batch, feature + features, token + tokens, token_end};
  }
};

/// Divides numbers below 2^31 by multiplying. A GPU has no divider, and a short kernel cannot start until it knows
/// where its tile is.
class Divisor {
 public:
  explicit Divisor(std::int64_t value = 1)
      : value_(value),
        shift_(31 + std::bit_width(value_ - 1)),
        multiplier_(ceil_div(std::uint64_t{1} << shift_, value_)) {}

  /// Returns the quotient, and leaves the remainder in `number`.
  SPMUL_HOST_DEVICE std::uint32_t divide(std::uint32_t& number) const {
    const auto quotient = static_cast<std::uint32_t>(std::uint64_t{number} * multiplier_ >> shift_);
    number -= quotient * value_;
    return quotient;
  }

 private:
  std::uint32_t value_, shift_, multiplier_;
};

/// A step is one cluster's tiles.
struct StepShape {
  std::uint32_t features, tokens;  ///< Of the output. A gated tile has two of the weight's rows for each feature.
  std::int64_t across;             ///< The steps that cover the features.

  StepShape(const Product& product, const Config& config)
      : features(config.tile_features * config.cluster_features / (product.epilogue.is_gated() ? 2 : 1)),
        tokens(config.tile_tokens * config.cluster_tokens),
        across(ceil_div(product.features(), features)) {}

  /// Refuses more steps than a launch can have. A persistent block counts past the last by up to twice the size of the
  /// grid, and must stay within an int.
  static int checked_count(std::int64_t steps, const Config& config) {
    require(steps * config.cluster_size() <= (std::int64_t{1} << 31) - 65536, "out has ", steps,
            " tiles, more than one launch can hold; multiply fewer batches at a time");
    return static_cast<int>(steps);
  }
};

/// Steps sweep all the tokens for one group of features before they start the next, so
/// the steps in flight form a compact patch whose operands stay in L2.
class BatchedSchedule {
 public:
  BatchedSchedule() = default;
  /// `blocks_at_once` is how many tiles the card works on together. If all of x stays in L2, a group is one step wide,
  /// so that the tiles that share a weight run side by side and it is read once.
  BatchedSchedule(const Product& product, const Config& config, int blocks_at_once, bool x_stays_in_l2 = false)
      : tokens_(static_cast<int>(product.tokens())) {
    const StepShape shape(product, config);
    step_features_ = shape.features;
    step_tokens_ = shape.tokens;
    const std::int64_t feature_steps = shape.across, token_steps = ceil_div(product.tokens(), step_tokens_);
    steps_ = StepShape::checked_count(product.batches() * feature_steps * token_steps, config);
    // The patch reads least when it takes as many bytes of weight as of x, and a feature has 9/16 of a token's bytes.
    const double best_features = std::sqrt(16.0 / 9 * blocks_at_once * config.tile_features * config.tile_tokens);
    const auto groups =
        std::max<std::int64_t>(std::lround(static_cast<double>(product.weight.rows) / best_features), 1);
    group_width_ = x_stays_in_l2 ? 1 : ceil_div(feature_steps, groups);
    full_groups_ = feature_steps / group_width_;
    by_batch_ = Divisor(feature_steps * token_steps);
    by_group_ = Divisor(group_width_ * token_steps);
    by_width_ = Divisor(group_width_);
    by_last_width_ = Divisor(std::max<std::int64_t>(feature_steps % group_width_, 1));
  }

  [[nodiscard]] SPMUL_HOST_DEVICE int steps() const { return steps_; }

  /// The first tile of a step. The cluster's others may lie outside the output.
  [[nodiscard]] SPMUL_HOST_DEVICE Origin origin(std::uint32_t step) const {
    const std::uint32_t batch = by_batch_.divide(step), group = by_group_.divide(step);
    const std::uint32_t token_step = group < full_groups_ ? by_width_.divide(step) : by_last_width_.divide(step);
    return {static_cast<int>(batch), static_cast<int>((group * group_width_ + step) * step_features_),
            static_cast<int>(token_step * step_tokens_), tokens_};
  }

 private:
  std::uint32_t step_features_ = 0, step_tokens_ = 0;
  std::uint32_t group_width_ = 1, full_groups_ = 0;
  Divisor by_batch_, by_group_, by_width_, by_last_width_;
  int steps_ = 0, tokens_ = 0;
};

/// How the blocks of a cluster divide a tile's stages along k, and which of them adds up each row of warps.
struct SplitK {
  int parts;
  std::array<int, Card::max_cluster + 1> starts{};  ///< The first stage of each part, and the last one's end.
  int owned_rows;
  std::array<std::uint8_t, WarpGrid::most_warps> owners{};

  SplitK(std::int64_t k_stages, int part_count, WarpGrid warps)
      : parts(part_count), owned_rows(warps.owned_rows(parts)) {
    for (int part = 0; part <= parts; ++part) starts.at(part) = static_cast<int>(k_stages * part / parts);
    for (int row = 0; row < warps.along_features; ++row) owners.at(row) = row / owned_rows;
  }
};

}  // namespace spmul::cuda
