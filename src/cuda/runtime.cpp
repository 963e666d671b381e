#include "cuda/runtime.hpp"

#include <cudaTypedefs.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <memory>
#include <mutex>

#include "core/error.hpp"

namespace spmul::cuda {
namespace {

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, index), "reading the GPU's properties");
  return value;
}

Card read_card(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  const double transfers_per_microsecond = 2e-3 * attribute(cudaDevAttrMemoryClockRate, index);  // The clock is in kHz.
  constexpr double slowest_memory = 1e5;  // For a driver that reports no clock.
  return {.name = properties.name,
          .compute_capability = properties.major * 10 + properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
          .shared_bytes_per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor),
          .l2_bytes = properties.l2CacheSize,
          .memory_bytes = static_cast<std::int64_t>(properties.totalGlobalMem),
          .memory_bytes_per_microsecond =
              std::max(transfers_per_microsecond * properties.memoryBusWidth / 8, slowest_memory)};
}

struct Machine {
  struct Slot {
    std::once_flag once;
    Card card;
  };

  int driver = 0, devices = 0;
  cudaError_t failure = cudaSuccess;
  std::unique_ptr<Slot[]> slots;

  Machine() {
    cudaDriverGetVersion(&driver);
    failure = cudaGetDeviceCount(&devices);
    if (failure != cudaSuccess) devices = 0;
    cudaGetLastError();
    slots = std::make_unique<Slot[]>(devices);
  }
};

const Machine& machine() {
  static const Machine instance;
  return instance;
}

[[noreturn]] void fail_without_gpu() {
  const Machine& m = machine();
  if (m.driver == 0) fail(Status::device, "no NVIDIA driver was found, so spmul cannot use a GPU");
  if (m.failure == cudaErrorInsufficientDriver) {
    fail(Status::device, "the NVIDIA driver supports CUDA ", m.driver / 1000, ".", m.driver / 10 % 100,
         ", but spmul was built with CUDA ", CUDART_VERSION / 1000, "; update the driver or build again");
  }
  fail(Status::device, "the NVIDIA driver found no usable GPU: ", cudaGetErrorString(m.failure));
}

/// Null on a thread that has not used a GPU.
CUcontext current_context() {
  static const auto get = reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  get(&context);
  return context;
}

/// Without a context it is GPU 0, whatever this library's own copy of the runtime selected last.
int current_device() {
  int index = 0;
  if (current_context() != nullptr) check(cudaGetDevice(&index), "asking for the current GPU");
  return index;
}

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("spmul");
  return handle;
}

}  // namespace

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  fail(result == cudaErrorMemoryAllocation ? Status::memory : Status::device, "CUDA failed while ", action, ": ",
       cudaGetErrorString(result));
}

int resolve_device(int index) {
  const int devices = machine().devices;
  if (devices == 0) fail_without_gpu();
  if (index == SPMUL_CURRENT_DEVICE) index = current_device();
  if (index < 0 || index >= devices) {
    fail(Status::device, "there is no GPU ", index, "; expected an index from 0 to ", devices - 1);
  }
  return index;
}

const Card& card(int index) {
  Machine::Slot& slot = machine().slots[index];
  std::call_once(slot.once, [&] { slot.card = read_card(index); });
  return slot.card;
}

void describe_build(BuildInfo& info) {
  info.cuda_toolkit = CUDART_VERSION;
  info.cuda_driver = machine().driver;
  info.cuda_devices = machine().devices;
  info.cuda_architectures = SPMUL_ARCHITECTURE_NAMES;
}

void* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr), "looking in the driver");
  if (address == nullptr) fail(Status::device, "the NVIDIA driver has no ", name, "; update it");
  return address;
}

DeviceScope::DeviceScope(Queue queue)
    : previous_(current_context()), has_switched_(queue.device.index != current_device()) {
  // A new thread has no context, which calls into the driver need.
  if (has_switched_ || previous_ == nullptr) check(cudaSetDevice(queue.device.index), "selecting the GPU");
}

/// cudaSetDevice would create a context on a GPU that the thread never used.
DeviceScope::~DeviceScope() {
  if (!has_switched_) return;
  void* set = nullptr;
  cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", &set, 12000, cudaEnableDefault, nullptr);
  if (set != nullptr) reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(set)(previous_);
}

void require_not_capturing(Queue queue, const char* operation) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream_of(queue), &status), "asking whether the stream is being captured");
  require(status == cudaStreamCaptureStatusNone, operation,
          " waits for the GPU, so it cannot be captured in a CUDA graph; call it before the capture");
}

Range::Range(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = sizeof(event);
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &event);
}

Range::~Range() { nvtxDomainRangePop(domain()); }

}  // namespace spmul::cuda
