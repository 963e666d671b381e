#pragma once

#include <mutex>

#include "cuda/runtime.hpp"

namespace spmul::cuda {

/// A word on the current GPU, for a call that waits for a kernel's verdict. It comes from a small static pool, because
/// allocating would take longer than the kernel.
class Answer {
 public:
  Answer();

  [[nodiscard]] std::int64_t* address() const { return address_; }

  /// Waits for the queue.
  [[nodiscard]] std::int64_t read(Queue queue) const;

 private:
  std::unique_lock<std::mutex> lease_;
  std::int64_t* address_ = nullptr;
};

}  // namespace spmul::cuda
