// Whether short jobs gain from threads at present.
#pragma once

#include <algorithm>
#include <chrono>

namespace spmul::cpu {

/// A team ends a job only when all of its threads have come. One that shares its core with another program may be
/// away for milliseconds, which is many short jobs. So this keeps the balance of what the team has saved and lost, and
/// when that runs out, short jobs stay on the caller's thread for a while.
class TeamAccount {
 public:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool is_resting(Clock::time_point now) const { return now < rests_until_; }

  /// `alone` is about what the job would have taken on one thread.
  void record(Clock::time_point start, Clock::time_point end, Clock::duration alone) {
    balance_ = std::min<Clock::duration>(balance_ + alone - (end - start), most_saved);
    if (balance_ >= -least_lost) return;
    rests_until_ = end + std::min<Clock::duration>(-balance_ * rest_for_each_lost, longest_rest);
    balance_ = {};
  }

 private:
  // Savings cover a rare stall, and waking a sleeping team must not count as one.
  static constexpr std::chrono::milliseconds most_saved{20}, least_lost{1}, longest_rest{200};
  // A rest is longer than the loss before it, so that trying the team again wastes little.
  static constexpr int rest_for_each_lost = 16;

  Clock::duration balance_{};
  Clock::time_point rests_until_;
};

}  // namespace spmul::cpu
