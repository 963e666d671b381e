// The library's only source of CPU threads.
#pragma once

#include <cstdint>
#include <functional>

namespace spmul::cpu {

/// How many threads parallel_for would use now. It follows OMP_NUM_THREADS and omp_set_num_threads, which PyTorch
/// calls.
int thread_count();

/// Runs body(task, thread) for each task below `tasks`, in any order; `thread` is below thread_count(). A single task
/// runs on the caller's thread. The first exception is rethrown. Results must not depend on which thread ran a task.
void parallel_for(std::int64_t tasks, const std::function<void(std::int64_t task, int thread)>& body);

}  // namespace spmul::cpu
