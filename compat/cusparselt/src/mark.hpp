// Marks the buffers that the drop-in compresses, and sees to it that no other is misread. compressed.hpp has the mark.
#pragma once

#include <vector>

#include "compressed.hpp"
#include "spmul/structured.h"

namespace spmul::dropin {

/// Follows a compression on the same stream.
void mark(const spmul_packed& weights, spmul_stream stream);

/// The buffer that a multiply was given, for as long as that call lasts. It is never written.
class GivenWeight {
 public:
  GivenWeight(const spmul_packed& given, bool was_column_major, Writer writer, spmul_stream stream);
  GivenWeight(const GivenWeight&) = delete;
  GivenWeight& operator=(const GivenWeight&) = delete;
  ~GivenWeight();

  /// The buffer itself where the kernels can read it, and otherwise a copy.
  [[nodiscard]] const spmul_packed& readable() const { return readable_; }

  /// Follows the multiply. Only the GPU can see the mark without a wait, so it is the GPU that overwrites the result
  /// of an unmarked buffer, and the error is logged by a later call or at exit.
  void guard(const spmul_dense& result) const;

 private:
  void copy_on_host();

  spmul_packed readable_;
  Compressed given_, gpu_copy_;
  std::vector<std::uint8_t> host_copy_;
  Writer writer_;
  spmul_stream stream_;
  int compute_capability_ = 0;
};

}  // namespace spmul::dropin
