#pragma once

#include <atomic>

#include "cuda/runtime.hpp"
#include "cuda/structured/dispatch/family.hpp"

namespace spmul::cuda {

struct Grid {
  int blocks, threads, shared_bytes;
  int cluster = 1;
};

/// Lifts a kernel's default limit of 48 KB of shared memory.
template <auto Kernel>
void allow_all_shared_memory(const Card& card) {
  check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes_per_block),
        "loading a kernel");
}

/// Lets the kernel start while the one before it drains. It must call ptx::wait_for_previous_kernel before it touches
/// global memory.
template <auto Kernel, class... Arguments>
void launch_overlapped(Queue queue, const Hardware& hardware, Grid grid, const Arguments&... arguments) {
  static std::atomic<std::uint64_t> allowed{0};  // A bit for each GPU.
  const std::uint64_t bit = std::uint64_t{1} << queue.device.index % 64;
  if ((allowed.load() & bit) == 0) {
    allow_all_shared_memory<Kernel>(hardware);
    allowed |= bit;
  }

  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream_of(queue),
                                  .attrs = attributes,
                                  .numAttrs = !hardware.has_clusters() ? 0U : (grid.cluster > 1 ? 2U : 1U)};
  if (cudaLaunchKernelEx(&config, Kernel, arguments...) == cudaSuccess) return;
  // The limit belongs to a context, and this one may be new.
  cudaGetLastError();
  allow_all_shared_memory<Kernel>(hardware);
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launching a 2:4 multiply");
}

/// Calls function.template operator()<Index>() with the index in `Tiles` of the tile that a configuration names.
template <const auto& Tiles, class Function>
void visit_tile(const Config& config, StagedWeight weight, Function function) {
  const std::size_t index = find_tile(Tiles, config, weight) - Tiles.data();
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    ((I == index ? function.template operator()<I>() : void()), ...);
  }(std::make_index_sequence<Tiles.size()>{});
}

}  // namespace spmul::cuda
