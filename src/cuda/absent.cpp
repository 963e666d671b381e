#include "core/error.hpp"
#include "cuda/backend.hpp"

namespace spmul::cuda {
namespace {

[[noreturn]] void fail_without_cuda() {
  fail(Status::device,
       "this spmul was built without CUDA, so it cannot use a GPU; install the CUDA toolkit (12.5 or later), put nvcc "
       "on PATH and build again");
}

}  // namespace

const StructuredBackend& structured_backend() { fail_without_cuda(); }
const general::Backend& general_backend() { fail_without_cuda(); }
int resolve_device(int /*index*/) { fail_without_cuda(); }
const Card& card(int /*index*/) { fail_without_cuda(); }
void describe_build(BuildInfo& info) { info.cuda_architectures = ""; }

Range::Range(const char* /*name*/) {}
Range::~Range() = default;

}  // namespace spmul::cuda
