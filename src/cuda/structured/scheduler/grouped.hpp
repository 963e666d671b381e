// The order of a grouped product's tiles. Only the GPU knows where the groups end, so the host bounds the count of
// steps, and the kernel finds each one's group.
//
// A strip is a step's tokens, across all the features. A group has as many strips as its tokens need, and an empty one
// has none. Its steps go down a band of strips before they move along the features, so the tiles that share a part of
// the weight run side by side, and the band's x stays in L2.
#pragma once

#include "cuda/structured/scheduler/batched.hpp"

namespace spmul::cuda {

class GroupedSchedule {
 public:
  /// A group, and how many strips precede it.
  struct Cursor {
    int group = 0;
    std::uint32_t strips_before = 0;
  };

  GroupedSchedule() = default;
  GroupedSchedule(const Product& product, const Config& config, const Card& card) {
    const StepShape shape(product, config);
    const std::int64_t tokens = product.tokens(), groups = std::min(product.batches(), tokens);
    // The count is largest if each group's first token opens a strip of its own.
    most_steps_ = StepShape::checked_count((groups + (tokens - groups) / shape.tokens) * shape.across, config);
    step_features_ = shape.features;
    step_tokens_ = shape.tokens;
    across_ = shape.across;
    const std::int64_t strip_bytes = std::max<std::int64_t>(product.x.cols, 1) * size_of(product.x.type) * shape.tokens;
    band_ = std::clamp<std::int64_t>(card.l2_bytes / 3 / strip_bytes, 1, most_steps_ / across_);
    by_tokens_ = Divisor(step_tokens_);
    by_across_ = Divisor(across_);
    by_band_ = Divisor(std::int64_t{band_} * across_);
  }

  [[nodiscard]] int most_steps() const { return most_steps_; }
  [[nodiscard]] SPMUL_HOST_DEVICE int steps_of(std::uint32_t strips) const {
    return static_cast<int>(strips * across_);
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t strip_of(std::uint32_t step) const { return by_across_.divide(step); }
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t strips_for(std::uint32_t tokens) const {
    tokens += step_tokens_ - 1;
    return by_tokens_.divide(tokens);
  }

  /// Moves the cursor on to a step's group, and gives the step's first tile. The ends must be good.
  SPMUL_HOST_DEVICE Origin origin(const Product& product, Cursor& at, std::uint32_t step) const {
    const std::uint32_t strip = strip_of(step);
    int start = 0, end = at.group == 0 ? 0 : static_cast<int>(product.end_of(at.group - 1));
    std::uint32_t strips = 0;
    for (;; at.strips_before += strips, ++at.group) {
      start = end;
      end = static_cast<int>(product.end_of(at.group));
      strips = strips_for(end - start);
      if (strip < at.strips_before + strips) break;
    }
    step -= at.strips_before * across_;
    const std::uint32_t first = by_band_.divide(step) * band_, height = strips - first < band_ ? strips - first : band_;
    return {at.group, static_cast<int>(step / height * step_features_),
            start + static_cast<int>((first + step % height) * step_tokens_), end};
  }

 private:
  std::uint32_t step_features_ = 0, step_tokens_ = 0, across_ = 1, band_ = 1;
  Divisor by_tokens_, by_across_, by_band_;
  int most_steps_ = 0;
};

/// Whichever of the two a product needs.
struct Schedule {
  BatchedSchedule batched;
  GroupedSchedule grouped;
  int most_steps;

  Schedule(const Product& product, const Config& config, const Card& card, int blocks_at_once,
           bool x_stays_in_l2 = false)
      : batched(product.is_grouped() ? BatchedSchedule()
                                     : BatchedSchedule(product, config, blocks_at_once, x_stays_in_l2)),
        grouped(product.is_grouped() ? GroupedSchedule(product, config, card) : GroupedSchedule()),
        most_steps(product.is_grouped() ? grouped.most_steps() : batched.steps()) {}
};

}  // namespace spmul::cuda
