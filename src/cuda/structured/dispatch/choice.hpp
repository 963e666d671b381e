// Choosing a kernel: pure arithmetic on the product's shape and the card's properties.
#pragma once

#include <string>
#include <vector>

#include "cuda/structured/dispatch/problem.hpp"

namespace spmul::cuda {

struct Candidate {
  Config config;
  double microseconds = 0;  ///< The model's estimate.
};

/// Takes any values, since a plan may come from a file.
bool can_run(const Config& config, const Problem& problem, const Hardware& hardware);

/// The configurations worth trying, the best estimate first. It is never empty.
/// A family that was asked for is the only one, if it has any.
std::vector<Candidate> rank_configs(const Problem& problem, const Hardware& hardware);

std::string describe(const Config& config);

/// Why a configuration of this family runs.
std::string reason_for(const Config& config, const Problem& problem, const Hardware& hardware);

}  // namespace spmul::cuda
