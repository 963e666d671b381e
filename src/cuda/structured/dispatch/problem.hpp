// What a kernel choice depends on. Plain data, so that choices can be tested without a GPU.
#pragma once

#include <array>

#include "cuda/card.hpp"
#include "cuda/structured/dispatch/tiles.hpp"
#include "cuda/structured/job.hpp"

namespace spmul::cuda {

struct Hardware : Card {
  /// By cluster size, for blocks that fill a multiprocessor. A cluster cannot span two of the card's groups of
  /// multiprocessors, so large ones leave some idle. All 0 before Hopper.
  std::array<int, max_cluster + 1> resident_clusters{};

  /// Overlapped launches came with clusters.
  [[nodiscard]] bool has_clusters() const { return resident_clusters[1] > 0; }
  [[nodiscard]] bool is_hopper() const { return compute_capability == 90 && has_clusters(); }

  /// On one multiprocessor. The driver takes 1 KB for each block.
  [[nodiscard]] int blocks_that_fit(int shared_bytes) const {
    return shared_bytes_per_multiprocessor / (shared_bytes + 1024);
  }
  /// A size at which this many do not fit.
  [[nodiscard]] int bytes_too_many_for(int blocks) const { return shared_bytes_per_multiprocessor / blocks - 896; }
};

struct Problem {
  enum class Input : std::uint8_t { k_contiguous, tokens_contiguous, irregular };

  Format format;
  std::int64_t batches = 1, weights = 1, features = 0, tokens = 0, slices = 0;

  Input input = Input::k_contiguous;
  bool needs_cuda_cores = false;
  bool promotes = false;
  bool stores_through_tma = false;
  Kernel asked = Kernel::automatic;

  static Problem of(const Product& product, Kernel asked) {
    const PackedView& weight = product.weight;
    Input input = Input::irregular;
    if (tma_can_address(product.x)) {
      input = Input::k_contiguous;
    } else if (size_of(weight.type) == 2 && tma_can_address(product.x.transposed())) {
      input = Input::tokens_contiguous;
    }
    return {.format = Format::of(weight),
            .batches = product.batches(),
            .weights = weight.batches,
            .features = product.features(),
            .tokens = product.tokens(),
            .slices = slices_of(weight),
            .input = input,
            .needs_cuda_cores = weight.type == Type::fp32 && !(product.fast && weight.pattern == Pattern::one_of_two),
            .promotes = Traits(product).promotes,
            .stores_through_tma = can_store_through_tma(product),
            .asked = asked};
  }

  /// How many clusters of a configuration's tiles cover the output.
  [[nodiscard]] std::int64_t steps(const Config& config) const {
    return batches * ceil_div(features, std::int64_t{config.tile_features} * config.cluster_features) *
           ceil_div(tokens, std::int64_t{config.tile_tokens} * config.cluster_tokens);
  }

  bool operator==(const Problem&) const = default;
};

}  // namespace spmul::cuda
