#include "cuda/backend.hpp"

#include "core/error.hpp"

namespace spmul::cuda {

const StructuredBackend& structured_backend() { fail(Status::device, "this spmul has no 2:4 kernels for the GPU"); }

}  // namespace spmul::cuda
