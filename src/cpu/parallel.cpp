#include "cpu/parallel.hpp"

#include <atomic>

#include "cpu/team_account.hpp"

#ifdef _OPENMP
#include <omp.h>

#include <cfenv>
#include <exception>

#include "cpu/fork.hpp"
#endif

namespace spmul::cpu {

#ifdef _OPENMP
namespace {

/// One parallel_for, shared by the threads that run it.
class Job {
 public:
  Job(std::int64_t tasks, TaskBody body) : tasks_(tasks), body_(body) { std::fegetenv(&environment_); }

  /// The team keeps its full size even for few tasks: libgomp ends the threads that a smaller team leaves over.
  void run() noexcept {
#pragma omp parallel num_threads(threads_)
    work(omp_get_thread_num());
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void work(int thread) noexcept {
    // A caller that flushes subnormals, as torch.set_flush_denormal does, must get the same bits from every thread.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    try {
      for (std::int64_t task = next_++; task < tasks_; task = next_++) body_(task, thread);
    } catch (...) {
      next_ = tasks_;
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
    std::fesetenv(&own);
  }

  std::int64_t tasks_;
  TaskBody body_;
  int threads_ = thread_count();
  std::fenv_t environment_{};
  std::atomic<std::int64_t> next_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace
#endif

int thread_count() {
#ifdef _OPENMP
  return omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
#else
  return 1;
#endif
}

void parallel_for(std::int64_t tasks, TaskBody body) {
#ifdef _OPENMP
  if (tasks > 1 && thread_count() > 1) {
    Job job(tasks, body);
    if (run_with_live_pool([](void* erased) noexcept { static_cast<Job*>(erased)->run(); }, &job)) {
      job.rethrow_failure();
      return;
    }
  }
#endif
  for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
}

void parallel_for_short(std::int64_t tasks, TaskBody body) {
  using Clock = TeamAccount::Clock;
  thread_local TeamAccount account;  // OpenMP gives each calling thread a team of its own.
  const Clock::time_point start = Clock::now();
  if (account.is_resting(start)) {
    for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  // The quickest task is one that was not interrupted.
  std::atomic<Clock::duration> quickest = Clock::duration::max();
  parallel_for(tasks, [&](std::int64_t task, int thread) {
    const Clock::time_point began = Clock::now();
    body(task, thread);
    const Clock::duration taken = Clock::now() - began;
    if (taken < quickest.load(std::memory_order_relaxed)) quickest.store(taken, std::memory_order_relaxed);
  });
  if (tasks > 0) account.record(start, Clock::now(), tasks * quickest.load());
}

}  // namespace spmul::cpu
