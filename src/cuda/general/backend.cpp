#include "cuda/general/backend.hpp"

#include "core/error.hpp"

namespace spmul::cuda {

const general::Backend& general_backend() { fail(Status::device, "this build has no general sparse GPU kernels"); }

}  // namespace spmul::cuda
