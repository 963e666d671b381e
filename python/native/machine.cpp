// Binds the calls that describe the build and the machine, and the log.
#include "errors.hpp"
#include "module.hpp"

namespace spmul::python {
namespace {

nb::dict describe_build() {
  const BuildInfo info = build_info();
  nb::dict fields;
  fields["cuda_toolkit"] = info.cuda_toolkit;
  fields["cuda_driver"] = info.cuda_driver;
  fields["cuda_devices"] = info.cuda_devices;
  fields["cuda_architectures"] = info.cuda_architectures;
  fields["cpu_threads"] = info.cpu_threads;
  fields["cpu_kernels"] = info.cpu_kernels;
  return fields;
}

nb::dict describe_gpu(int index) {
  const GpuInfo info = gpu_info(index);
  nb::dict fields;
  fields["name"] = static_cast<const char*>(info.name);
  fields["compute_capability"] = info.compute_capability;
  fields["multiprocessors"] = info.multiprocessors;
  fields["memory_bytes"] = info.memory_bytes;
  return fields;
}

/// Python holds the user's callback, so that replacing it cannot race with a message on another thread.
void log_to_python(spmul_log_level level, const char* message, void* /*user_data*/) {
  const Locked locked;
  try {
    in_python([&] { imported("spmul._core.log", "deliver")(level, message); });
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("spmul's log callback");
  }
}

}  // namespace

void bind_machine(nb::module_& module) {
  module.def("version", spmul_version);
  module.def("build_info", describe_build);
  module.def("gpu_info", describe_gpu);
  module.def("set_log", [](int level, bool to_python) {
    const Unlocked released;
    set_log(static_cast<LogLevel>(level), to_python ? log_to_python : nullptr);
  });
}

}  // namespace spmul::python
