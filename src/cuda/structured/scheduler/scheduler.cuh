// A warp's way through the steps of a Schedule.
#pragma once

#include <optional>

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/job.hpp"
#include "cuda/structured/scheduler/grouped.hpp"

namespace spmul::cuda {

class Scheduler {
 public:
  /// A whole warp constructs it. For a grouped product it waits for the previous kernel, which may write the ends.
  __device__ __forceinline__ Scheduler(const Job& job, const Schedule& schedule, int first_step)
      : job_(job), schedule_(schedule), steps_(schedule.most_steps) {
    if (job.is_grouped()) count_strips(first_step);
  }

  /// The first tile of a block's only step, if there is such a step. All its `threads` call this. A short kernel feels
  /// each miss in the instruction cache, so a plain product jumps over the grouped one's code just once.
  __device__ __forceinline__ static std::optional<Origin> only_step(const Job& job, const Schedule& schedule, int step,
                                                                    int threads) {
    if (!job.is_grouped()) return schedule.batched.origin(step);
    Scheduler scheduler(job, schedule, step);
    scheduler.fill_other_tokens(static_cast<int>(threadIdx.x), threads);
    if (step >= scheduler.steps()) return std::nullopt;
    return scheduler.origin(step);
  }

  [[nodiscard]] __device__ __forceinline__ int steps() const { return steps_; }

  /// The first tile of a step. Steps must not go back, and a lone thread may ask.
  __device__ __forceinline__ Origin origin(int step) {
    return job_.is_grouped() ? schedule_.grouped.origin(job_, cursor_, step) : schedule_.batched.origin(step);
  }

  /// The grid shares the tokens that no group has. They get zeros, or with bad ends all get NaN. `thread` counts the
  /// block's `threads` that call this.
  __device__ __forceinline__ void fill_other_tokens(int thread, int threads) const {
    if (!job_.is_grouped()) return;
    const View& out = job_.out;
    const int size = size_of(out.type);
    const bool is_bad = steps_ < 0, is_integer = out.type == Type::int8 || out.type == Type::int32;
    const std::uint32_t bits = !is_bad ? 0 : (is_integer ? 1U << (8 * size - 1) : ~0U);
#pragma unroll 1
    for (std::int64_t token = (is_bad ? 0 : job_.end_of(out.batches - 1)) + blockIdx.x; token < out.rows;
         token += gridDim.x) {
#pragma unroll 1
      for (int feature = thread; feature < out.cols; feature += threads) {
        if (size == 1) out.at<std::uint8_t>(0, token, feature) = bits;
        if (size == 2) out.at<std::uint16_t>(0, token, feature) = bits;
        if (size == 4) out.at<std::uint32_t>(0, token, feature) = bits;
      }
    }
  }

 private:
  /// Each lane checks and counts a run of groups. The cursor starts at the run that holds the first step.
  __device__ __forceinline__ void count_strips(int first_step) {
    const GroupedSchedule& grouped = schedule_.grouped;
    const int lane = threadIdx.x % 32, groups = static_cast<int>(job_.batches()), run = ceil_div(groups, 32);
    const int first = min(lane * run, groups), end = min(first + run, groups);
    ptx::wait_for_previous_kernel();
    std::int64_t start = first == 0 ? 0 : job_.end_of(first - 1);
    std::uint32_t own = 0;
    bool is_bad = false;
#pragma unroll 2
    for (int group = first; group < end; ++group) {
      const std::int64_t next = job_.end_of(group);
      is_bad |= next < start || next > job_.tokens();
      own += grouped.strips_for(static_cast<std::uint32_t>(next) - static_cast<std::uint32_t>(start));
      start = next;
    }
    std::uint32_t up_to_own = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const std::uint32_t below = __shfl_up_sync(~0U, up_to_own, distance);
      if (lane >= distance) up_to_own += below;
    }
    const int holder = __popc(__ballot_sync(~0U, up_to_own <= grouped.strip_of(first_step))) % 32;
    cursor_ = {holder * run, __shfl_sync(~0U, up_to_own - own, holder)};
    const int steps = grouped.steps_of(__shfl_sync(~0U, up_to_own, 31));
    steps_ = __any_sync(~0U, is_bad) ? -1 : steps;
  }

  const Job& job_;
  const Schedule& schedule_;
  int steps_;  ///< -1 if the ends are bad.
  GroupedSchedule::Cursor cursor_;
};

}  // namespace spmul::cuda
