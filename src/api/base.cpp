// The C functions of base.h that describe the library and the machine.
#include "api/boundary.hpp"
#include "core/log.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/parallel.hpp"

using namespace spmul;
using namespace spmul::api;

int32_t spmul_version(void) { return SPMUL_VERSION_MAJOR * 10000 + SPMUL_VERSION_MINOR * 100 + SPMUL_VERSION_PATCH; }

spmul_status spmul_get_build_info(spmul_build_info* info) {
  return guarded(__func__, [&] {
    BuildInfo found{};
    cuda::describe_build(found);
    found.cpu_threads = cpu::thread_count();
    found.cpu_kernels = name_of(cpu::instruction_set());
    write_info(info, found);
  });
}

spmul_status spmul_get_gpu_info(int32_t index, spmul_gpu_info* info) {
  return guarded(__func__, [&] {
    const cuda::Card& card = cuda::card(cuda::resolve_device(index));
    GpuInfo found{};
    write_text(card.name, found.name, sizeof(found.name));
    found.compute_capability = card.compute_capability;
    found.multiprocessors = card.multiprocessors;
    found.memory_bytes = card.memory_bytes;
    write_info(info, found);
  });
}

spmul_status spmul_set_log(spmul_log_level level, spmul_log_callback callback, void* user_data) {
  return guarded(__func__, [&] {
    require(level >= SPMUL_LOG_OFF && level <= SPMUL_LOG_INFO, "level is ", level, "; expected 0 to 3");
    logging::configure(static_cast<LogLevel>(level), callback, user_data);
  });
}
