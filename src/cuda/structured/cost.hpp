#pragma once

#include "cuda/structured/problem.hpp"

namespace spmul::cuda {

/// The time of one call in a stream of them, with the weight in memory and not in L2. The configuration can run.
double estimate_microseconds(const Config& config, const Problem& problem, const Hardware& hardware);

}  // namespace spmul::cuda
