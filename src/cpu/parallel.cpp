#include "cpu/parallel.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

#include <exception>

namespace spmul::cpu {

int thread_count() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

void parallel_for(std::int64_t tasks, const std::function<void(std::int64_t task, int thread)>& body) {
#ifdef _OPENMP
  if (tasks > 1 && thread_count() > 1) {
    std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic)
    for (std::int64_t task = 0; task < tasks; ++task) {
      try {
        body(task, omp_get_thread_num());
      } catch (...) {
#pragma omp critical(spmul_failure)
        if (!failure) failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
}

}  // namespace spmul::cpu
