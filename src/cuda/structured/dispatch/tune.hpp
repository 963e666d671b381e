#pragma once

#include <span>

#include "cuda/structured/kernels.hpp"

namespace spmul::cuda {

/// Microseconds a call for each configuration: the median of `rounds` that take turns, each about `round_microseconds`
/// long. Calls follow one another in a graph and rotate through copies of the weight, so that it comes from memory as
/// in a model. Results go to scratch memory.
std::vector<float> time_candidates(Queue queue, const Product& product, std::span<const Candidate> candidates,
                                   const Hardware& hardware, int rounds, double round_microseconds);

TunedConfig find_fastest(Queue queue, const Product& product, std::vector<Candidate> candidates,
                         const Hardware& hardware);

}  // namespace spmul::cuda
