#pragma once

#include <mutex>

#include "cuda/runtime.hpp"

namespace spmul::cuda {

/// The status of a check that the caller waits for. It comes from a small static pool, because allocating would take
/// longer than the check.
class Verdict {
 public:
  /// Resets it on the queue, whose GPU is the current one.
  explicit Verdict(Queue queue);

  [[nodiscard]] PatternStatus status() const { return status_; }

  /// Waits for the queue.
  [[nodiscard]] std::int64_t first_bad_group() const;

 private:
  cudaStream_t stream_;
  std::unique_lock<std::mutex> lease_;
  PatternStatus status_{};  ///< Its flag is in pinned memory, so a good weight needs no transfer.
};

}  // namespace spmul::cuda
