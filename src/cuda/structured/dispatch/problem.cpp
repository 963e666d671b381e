#include <cmath>

#include "cuda/structured/dispatch/choice.hpp"

namespace spmul::cuda {
namespace {

StagedWeight staged_weight(const Product& product) {
  StagedWeight weight = visit_format(product.weight, [](const auto& format) { return staged(format); });
  weight.is_gated = product.epilogue.is_gated();
  weight.up_offset = static_cast<int>(product.epilogue.up_rows % metadata::block_rows);
  return weight;
}

}  // namespace

Problem::Input input_of(const Product& product, const Hardware& hardware) {
  if (tma_can_address(product.x)) return Problem::Input::k_contiguous;
  // A box of TMA's starts at a multiple of 16 bytes, and a group may not.
  const bool can_transpose = hardware.is_hopper() && size_of(product.weight.type) == 2 && !product.is_grouped() &&
                             staged_weight(product).staging.takes_column_major_x;
  return can_transpose && tma_can_address(product.x.transposed()) ? Problem::Input::tokens_contiguous
                                                                  : Problem::Input::irregular;
}

Problem Problem::of(const Product& product, const Hardware& hardware, Kernel asked) {
  const PackedView& weight = product.weight;
  const Traits traits(product);
  return {.hardware = &hardware,
          .weight = staged_weight(product),
          .batches = product.batches(),
          .weights = weight.batches,
          .features = weight.rows,
          .tokens = product.tokens(),
          .slices = slices_of(weight),
          .input = input_of(product, hardware),
          .is_grouped = product.is_grouped(),
          .needs_full_fp32 = weight.type == Type::fp32 && !(product.fast && weight.pattern == Pattern::one_of_two),
          .promotes = traits.promotes,
          .output = {.element_bytes = size_of(product.out.type),
                     .takes_tma = traits.can_store_through_tma(product),
                     .is_plain = traits.out_is_plain,
                     .has_addend = traits.adds != Traits::Adds::nothing,
                     .activates = product.epilogue.activation.kind > Activation::relu,
                     .needs_registers = traits.finishes_by_element || size_of(product.out.type) != 2},
          .asked = asked};
}

std::int64_t Problem::steps(const Config& config) const {
  return std::llround(strips(std::int64_t{config.tile_tokens} * config.cluster_tokens)) *
         ceil_div(features, std::int64_t{config.tile_features} * config.cluster_features);
}

/// Routing is uneven, and unknown here. Of all distributions of a group's size with the right mean, the geometric one
/// assumes least. In it, a group has more than n tokens with probability q^(n + 1).
double Problem::strips(std::int64_t length) const {
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  if (!is_grouped || batches == 1) return real(batches) * real(ceil_div(tokens, length));
  const double q = real(tokens) / real(tokens + batches);
  return std::max(real(batches) * q / (1 - std::pow(q, real(length))), 1.0);
}

double Problem::weights_read() const { return is_grouped ? strips(INT32_MAX) : static_cast<double>(weights); }

}  // namespace spmul::cuda
