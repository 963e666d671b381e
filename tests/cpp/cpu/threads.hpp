#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/parallel.hpp"

namespace spmul::test {

/// Sets the thread count while it lives, as PyTorch does.
class Threads {
 public:
  explicit Threads(int count) { set(count); }
  ~Threads() { set(previous_); }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;

 private:
  static void set([[maybe_unused]] int count) {
#ifdef _OPENMP
    omp_set_num_threads(count);
#endif
  }

  int previous_ = cpu::thread_count();
};

}  // namespace spmul::test
