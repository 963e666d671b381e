#pragma once

#include <unistd.h>

#include <atomic>

namespace spmul::general {

/// A mutex that a forked child finds unlocked, since the thread that held it is not there. What it guards must
/// therefore be whole at every moment.
class ForkSafeMutex {
 public:
  void lock() {
    const pid_t self = getpid();
    while (holder_.exchange(self) == self) holder_.wait(self);
  }

  void unlock() {
    holder_ = 0;
    holder_.notify_one();
  }

 private:
  std::atomic<pid_t> holder_ = 0;  ///< The process, or 0.
};

}  // namespace spmul::general
