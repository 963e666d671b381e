#include <map>
#include <mutex>

#include "core/error.hpp"
#include "cuda/structured/launch.cuh"

namespace spmul::cuda {
namespace {

/// It is compiled for the same targets as the mma.sp kernel, and stands in for it in questions to the driver.
__global__ void probe() {}

int count_resident_clusters(int size, const Card& card) {
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(size * card.multiprocessors),
                                  .blockDim = dim3(256),
                                  .dynamicSmemBytes = static_cast<std::size_t>(card.shared_bytes_per_block),
                                  .attrs = &cluster,
                                  .numAttrs = 1};
  int clusters = 0;
  const cudaError_t result = cudaOccupancyMaxActiveClusters(&clusters, probe, &config);
  if (result == cudaErrorInvalidClusterSize) {  // A small card, or a slice of one, may not take the largest.
    cudaGetLastError();
    return 0;
  }
  check(result, "counting the GPU's clusters");
  return clusters;
}

Hardware read_hardware(int device) {
  Hardware hardware{card(device)};
  if (hardware.compute_capability < 80) {
    fail(Status::device, hardware.name, " has compute capability ", hardware.compute_capability / 10, '.',
         hardware.compute_capability % 10, "; 2:4 products need 8.0 or later, or the CPU");
  }
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, probe), "looking for this GPU among SPMUL_CUDA_ARCHITECTURES");
  if (code.ptxVersion < 90) return hardware;  // The code that this card runs was not compiled for clusters.
  allow_all_shared_memory<probe>(hardware);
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
