// The loop of every fuzz test.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>

namespace spmul::test {

/// Calls trial(seed) for the usual number of seeds, or for as long as SPMUL_FUZZ_SECONDS says, until one fails.
template <class Trial>
void fuzz(int usual, Trial trial) {
  using Clock = std::chrono::steady_clock;
  const char* seconds = std::getenv("SPMUL_FUZZ_SECONDS");
  const auto end = Clock::now() + std::chrono::seconds(seconds != nullptr ? std::stoi(seconds) : 0);
  int seed = 0;
  for (; (seed < usual || Clock::now() < end) && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    trial(seed);
  }
  if (seconds != nullptr) std::cout << seed << " trials\n";
}

}  // namespace spmul::test
