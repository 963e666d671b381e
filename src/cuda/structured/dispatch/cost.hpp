#pragma once

#include "cuda/structured/dispatch/problem.hpp"

namespace spmul::cuda {

/// The time of one call in a stream of them, with the weight in memory and not in L2. The configuration can run.
double estimate_microseconds(const Config& config, const Problem& problem, const Hardware& hardware);

/// A last wave of large tiles can leave most of the card idle. Its tokens then get a launch of their own, on these
/// small ones, which can run whatever the wide kernel can.
inline constexpr Config tail_config{Family::wide, 128, 128, 1, 3, 2, 1};

/// How many tokens a configuration leaves to that launch; 0 unless it saves time.
std::int64_t tail_tokens(const Config& config, const Problem& problem, const Hardware& hardware);

}  // namespace spmul::cuda
