#include "native.hpp"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "failure.hpp"

namespace spmul::dropin {
namespace {

constexpr const char* library_name = "libspmul.so.0";

/// Every installation has libspmul one folder above this library, and a program that ships both has them side by side.
void* open_library() {
  Dl_info self{};
  std::array<char, PATH_MAX> path{};
  if (dladdr(library_name, &self) != 0 && realpath(self.dli_fname, path.data()) != nullptr) {
    std::string folder = path.data();
    folder.erase(folder.rfind('/'));
    for (const char* way : {"/", "/../"}) {
      if (void* library = dlopen((folder + way + library_name).c_str(), RTLD_NOW)) return library;
    }
  }
  return dlopen(library_name, RTLD_NOW);
}

void* loaded(void* result) {
  if (result == nullptr) fail(CUSPARSE_STATUS_NOT_INITIALIZED, "cannot load spmul: ", dlerror());
  return result;
}

Native load_functions() {
  void* library = loaded(open_library());
  const auto bind = [library]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(loaded(dlsym(library, name)));
  };
  Native functions{};
  bind(functions.last_error, "spmul_last_error");
  bind(functions.get_gpu_info, "spmul_get_gpu_info");
  bind(functions.packed_bytes, "spmul_packed_bytes");
  bind(functions.prune, "spmul_prune");
  bind(functions.check_async, "spmul_check_async");
  bind(functions.compress_async, "spmul_compress_async");
  bind(functions.linear, "spmul_linear");
  bind(functions.explain, "spmul_explain");
  bind(functions.list_plans, "spmul_list_plans");
  bind(functions.tune, "spmul_tune");
  bind(functions.check_plan, "spmul_check_plan");
  return functions;
}

cusparseStatus_t status_of(spmul_status status) {
  switch (status) {
    case SPMUL_ERROR_ARGUMENT: return CUSPARSE_STATUS_INVALID_VALUE;
    case SPMUL_ERROR_TYPE: return CUSPARSE_STATUS_NOT_SUPPORTED;
    case SPMUL_ERROR_MEMORY: return CUSPARSE_STATUS_ALLOC_FAILED;
    case SPMUL_ERROR_DEVICE:
      return compute_capability() == 0 ? CUSPARSE_STATUS_NOT_INITIALIZED : CUSPARSE_STATUS_EXECUTION_FAILED;
    default: return CUSPARSE_STATUS_INTERNAL_ERROR;
  }
}

}  // namespace

const Native& native() {
  static const Native functions = load_functions();
  return functions;
}

int compute_capability() {
  spmul_gpu_info gpu{.struct_size = sizeof(gpu)};
  return native().get_gpu_info(SPMUL_CURRENT_DEVICE, &gpu) == SPMUL_SUCCESS ? gpu.compute_capability : 0;
}

void check(spmul_status status) {
  if (status == SPMUL_SUCCESS) return;
  const std::string message = native().last_error();  // status_of may replace it.
  throw Failure(status_of(status), message);
}

}  // namespace spmul::dropin
