// Whether a product takes the tensor cores, and how. These are pure functions of sizes and of the card, so a call's
// bits do not depend on the calls before it, and they are tested without a GPU.
#pragma once

#include <string>

#include "cuda/general/tensor_cores/config.hpp"
#include "cuda/structured/dispatch/hardware.hpp"

namespace spmul::general::device::bitmap {

struct Problem {
  Csr a;  ///< Only its sizes count.
  std::int64_t tokens = 0;
  /// Each kernel copies a dense factor that is not in its order. The CSR kernels want rows, and this one tokens.
  bool has_aligned_rows = false, has_aligned_tokens = true;
  bool must_pack = false;

  static Problem of(const Csr& a, const View& b, bool must_pack);
};

struct Verdict {
  enum Reason : std::uint8_t { other_card, too_sparse, too_small, slower, faster } reason;
  Config config{};  ///< This and the estimates are there if the matrix deserves the form.
  double bitmap_microseconds = 0, csr_microseconds = 0;

  [[nodiscard]] bool deserves_form() const { return reason == slower || reason == faster; }
};

Verdict judge(const Problem& problem, const cuda::Hardware& hardware);

/// It starts with the kernel's name.
std::string describe(const Verdict& verdict, bool must_pack);

Config fastest_config(const Problem& problem, const cuda::Hardware& hardware);

}  // namespace spmul::general::device::bitmap
