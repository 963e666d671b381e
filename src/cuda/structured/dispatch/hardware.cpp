#include "cuda/structured/dispatch/hardware.hpp"

#include <map>
#include <mutex>

#include "core/error.hpp"
#include "cuda/structured/kernels.hpp"

namespace spmul::cuda {
namespace {

Hardware read_hardware(int device) {
  Hardware hardware{card(device)};
  if (hardware.compute_capability < 80) {
    fail(Status::device, hardware.name, " has compute capability ", hardware.compute_capability / 10, '.',
         hardware.compute_capability % 10, "; 2:4 products need 8.0 or later, or the CPU");
  }
  if (!mma_kernel_has_hopper_features()) return hardware;
  for (int size = 1; size <= Card::max_cluster; ++size) {
    hardware.resident_clusters.at(size) = count_resident_clusters(size, hardware);
  }
  return hardware;
}

}  // namespace

const Hardware& hardware_of(int device) {
  static std::mutex mutex;
  static std::map<int, Hardware> known;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known.emplace(device, read_hardware(device)).first->second;
}

}  // namespace spmul::cuda
