// What src/api sees of CUDA. In a build without it, absent.cpp answers with an error that says so.
#pragma once

#include "core/general/backend.hpp"
#include "core/structured/backend.hpp"
#include "cuda/card.hpp"

namespace spmul::cuda {

const StructuredBackend& structured_backend();
const general::Backend& general_backend();

/// Checks that the GPU exists, and turns SPMUL_CURRENT_DEVICE into its index.
int resolve_device(int index);

/// `index` has been resolved.
const Card& card(int index);

/// Fills the CUDA fields. It never fails: what is missing is 0.
void describe_build(BuildInfo& info);

/// An NVTX range.
class Range {
 public:
  explicit Range(const char* name);
  ~Range();
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
};

}  // namespace spmul::cuda
