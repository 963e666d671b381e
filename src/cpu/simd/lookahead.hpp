// Prefetching that is spread evenly over a loop.
#pragma once

#include "cpu/simd/elements.hpp"

namespace spmul::cpu::SPMUL_TARGET {

/// Short runs of memory, which no hardware prefetcher follows. A core has few misses in flight, so asking for them all
/// at once would stall it for as long as loading them does.
template <int MostRuns>
class Lookahead {
 public:
  void add(const void* first, int bytes) { runs_[count_++] = {first, bytes}; }

  /// Call this in each of a loop's `turns`.
  [[gnu::always_inline]] void fetch_share(int turns) {
    for (owed_ += count_; owed_ >= turns; owed_ -= turns) {
      const auto [first, bytes] = runs_[fetched_++];
      const auto skew = static_cast<int>(reinterpret_cast<std::uintptr_t>(first) % 64);
      for (int at = -skew; at < bytes; at += 64) prefetch<Cache::second>(first, at);
    }
  }

 private:
  struct Run {
    const void* first;
    int bytes;
  };

  Run runs_[MostRuns];
  int count_ = 0, fetched_ = 0, owed_ = 0;
};

}  // namespace spmul::cpu::SPMUL_TARGET
