// Choosing a kernel is pure arithmetic on a product's shape and a card's properties.
#pragma once

#include <vector>

#include "cuda/structured/dispatch/hardware.hpp"
#include "cuda/structured/job.hpp"

namespace spmul::cuda {

/// All that a choice depends on. Products with equal problems share one choice.
struct Problem {
  enum class Input : std::uint8_t { k_contiguous, tokens_contiguous, irregular };

  const Hardware* hardware;
  StagedWeight weight;
  std::int64_t batches = 1, weights = 1, features = 0, tokens = 0, slices = 0;

  Input input = Input::k_contiguous;
  bool needs_cuda_cores = false, promotes = false, stores_through_tma = false;
  Kernel asked = Kernel::automatic;

  static Problem of(const Product& product, const Hardware& hardware, Kernel asked) {
    const PackedView& weight = product.weight;
    const Traits traits(product);
    Input input = Input::irregular;
    if (tma_can_address(product.x)) {
      input = Input::k_contiguous;
    } else if (size_of(weight.type) == 2 && tma_can_address(product.x.transposed())) {
      input = Input::tokens_contiguous;
    }
    return {.hardware = &hardware,
            .weight = visit_format(weight, [](const auto& format) { return staged(format); }),
            .batches = product.batches(),
            .weights = weight.batches,
            .features = product.features(),
            .tokens = product.tokens(),
            .slices = slices_of(weight),
            .input = input,
            .needs_cuda_cores = weight.type == Type::fp32 && !(product.fast && weight.pattern == Pattern::one_of_two),
            .promotes = traits.promotes,
            .stores_through_tma = traits.can_store_through_tma(product.out),
            .asked = asked};
  }

  /// How many clusters of a configuration's tiles cover the output.
  [[nodiscard]] std::int64_t steps(const Config& config) const {
    return batches * ceil_div(features, std::int64_t{config.tile_features} * config.cluster_features) *
           ceil_div(tokens, std::int64_t{config.tile_tokens} * config.cluster_tokens);
  }

  bool operator==(const Problem&) const = default;
};

/// A configuration for a problem, with all that its launch needs, so that a repeated call works nothing out again.
struct Choice {
  Problem problem;
  Config config;
  double microseconds = 0;  ///< The estimate for one call among many, whose weight comes from memory and not from L2.
  int shared_bytes = 0;     ///< What each block asks for.
  int split_k_offset = 0;   ///< The narrow kernel's; see HopperJob.
  int store_buffers = 0, tail_store_buffers = 0;  ///< The wide kernel's, for each warpgroup.
  std::int64_t tail_tokens = 0;                   ///< How many tokens the wide kernel leaves to a second launch.
};

/// The configurations worth trying, the best estimate first. There is always one.
std::vector<Choice> rank_choices(const Problem& problem);

/// Is empty if the configuration cannot run the problem. It may hold any values, since a plan may come from a file.
std::optional<Choice> choice_of(const Config& config, const Problem& problem);

/// The queue's GPU must be the current one.
void launch_product(Queue queue, const Product& product, const Choice& choice);

std::string describe(const Config& config);
/// Says why rank_choices put this choice's family first.
std::string reason_for(const Choice& choice);

}  // namespace spmul::cuda
