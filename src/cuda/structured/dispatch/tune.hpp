#pragma once

#include <span>

#include "core/structured/backend.hpp"
#include "cuda/structured/dispatch/choice.hpp"

namespace spmul::cuda {

/// Gives each choice's microseconds a call, as the median of `rounds` that take turns and last about
/// `round_microseconds`. Calls follow one another in a graph and rotate through copies of the weight, so that it comes
/// from memory as in a model. Results go to scratch memory.
std::vector<float> time_choices(Queue queue, const Product& product, std::span<const Choice> choices, int rounds,
                                double round_microseconds);

/// `choices` is ranked.
TunedConfig find_fastest(Queue queue, const Product& product, std::vector<Choice> choices);

}  // namespace spmul::cuda
