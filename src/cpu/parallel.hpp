// The library's only source of CPU threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace spmul::cpu {

/// A borrowed callable of (task, thread). Unlike std::function it never allocates.
class TaskBody {
 public:
  template <class Body>
  TaskBody(const Body& body)  // NOLINT(google-explicit-constructor): callers pass lambdas.
      : body_(&body), call_([](const void* erased, std::int64_t task, int thread) {
          (*static_cast<const Body*>(erased))(task, thread);
        }) {}

  void operator()(std::int64_t task, int thread) const { call_(body_, task, thread); }

 private:
  const void* body_;
  void (*call_)(const void*, std::int64_t, int);
};

/// How many threads parallel_for would use now. It follows OMP_NUM_THREADS and omp_set_num_threads, which PyTorch
/// calls, and is 1 inside a parallel region.
int thread_count();

/// Runs body(task, thread) for each task below `tasks`; `thread` is below thread_count(). Free threads take the tasks
/// in rising order, and a single task runs on the caller's thread. The first exception is rethrown. It is safe in a
/// forked child. Results must not depend on which thread ran a task.
void parallel_for(std::int64_t tasks, TaskBody body);

/// The same for a job of equal tasks that takes at most a few milliseconds. It stays on the caller's thread while
/// other programs keep the team's cores busy.
void parallel_for_short(std::int64_t tasks, TaskBody body);

/// In entries or elements: some tens of microseconds, which repays waking a thread.
inline constexpr std::int64_t task_work = 1 << 15;

struct Range {
  std::int64_t begin, end;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

/// Calls body(range) for parts of `count` items that each cost `work`, on all threads.
template <class Body>
void for_each_range(std::int64_t count, std::int64_t work, const Body& body) {
  const std::int64_t step = ceil_div(task_work, std::max<std::int64_t>(work, 1));
  parallel_for(ceil_div(count, step), [&](std::int64_t task, int /*thread*/) {
    body(Range{task * step, std::min(count, (task + 1) * step)});
  });
}

}  // namespace spmul::cpu
