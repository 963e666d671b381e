// The library's only source of CPU threads.
#pragma once

#include <cstdint>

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

}  // namespace spmul::cpu
