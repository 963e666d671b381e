#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace spmul::cuda {

/// What kernel choices need to know of a GPU. Plain data, so that they can be tested without one.
struct Card {
  static constexpr int max_cluster = 8;

  std::string name;
  int compute_capability = 0;  ///< major * 10 + minor
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_multiprocessor = 0;
  std::int64_t l2_bytes = 0;
  std::int64_t memory_bytes = 0;
  double memory_bytes_per_microsecond = 0;  ///< The peak.
};

}  // namespace spmul::cuda
