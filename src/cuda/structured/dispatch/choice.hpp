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
  /// `features` counts the weight's rows.
  std::int64_t batches = 1, weights = 1, features = 0, tokens = 0, slices = 0;

  Input input = Input::k_contiguous;
  bool is_grouped = false, needs_full_fp32 = false, promotes = false;

  /// What the epilogue does, as far as that takes time or registers.
  struct Output {
    int element_bytes = 2;
    bool takes_tma = true, is_plain = true, has_addend = false, activates = false, needs_registers = false;
    bool operator==(const Output&) const = default;
  } output{};
  Kernel asked = Kernel::automatic;

  static Problem of(const Product& product, const Hardware& hardware, Kernel asked);

  /// How many clusters of a configuration's tiles cover the output. For a grouped product it is an estimate.
  [[nodiscard]] std::int64_t steps(const Config& config) const;
  /// How many runs of `length` tokens the batches have between them, and how many batches have any.
  [[nodiscard]] double strips(std::int64_t length) const;
  [[nodiscard]] double weights_read() const;

  bool operator==(const Problem&) const = default;
};

/// How x lies, among the ways in which the fast kernels can fetch it for this weight and card.
Problem::Input input_of(const Product& product, const Hardware& hardware);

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
