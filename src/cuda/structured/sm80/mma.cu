// The kernel for compute capability 8.0 and up, which also takes whatever TMA cannot address.
//
// Every thread copies with cp.async, and every warp multiplies. With few tokens the warps of a block split k, which
// gives a small tile enough bytes in flight without a workspace. So do the blocks of a cluster, on cards that have
// them.
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/dispatch/occupancy.hpp"
#include "cuda/structured/epilogue/split_k.cuh"
#include "cuda/structured/epilogue/warp_writer.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm80/mma_warp.cuh"

namespace spmul::cuda {
namespace {

template <MmaTile Tile>
struct alignas(128) MmaHeader {
  ptx::Barrier received[WarpGrid::most_warps];
  Terms<Tile.features, Tile.tokens> terms;
};

/// The first turns only load. `Bits` is as wide as an element of x.
template <class Bits, MmaTile Tile, class Multiply>
__device__ __forceinline__ void run_ring(ptx::SharedAddress ring, int stage_bytes, int k_stages,
                                         MmaLoader<Tile>& loader, Multiply multiply) {
  const ptx::SharedAddress last = ring + (Tile.stages - 1) * stage_bytes;
  ptx::SharedAddress stage = ring;
#pragma unroll 1
  for (int turn = 1 - Tile.stages; turn < k_stages; ++turn) {
    ptx::wait_for_copies<Tile.stages - 2>();
    __syncthreads();
    loader.template load_next<Bits>(stage);
    stage = stage == last ? ring : stage + stage_bytes;
    if (k_stages - turn <= Tile.stages + 2) ptx::let_next_kernel_start();  // As the last loads start.
    if (turn >= 0) multiply(stage);
  }
}

template <std::size_t Index>
__global__ void __launch_bounds__(MmaTile::threads, mma_tiles[Index].blocks_by_registers())
    mma_kernel(const __grid_constant__ Job job, const Schedule schedule, const __grid_constant__ Split split) {
  constexpr MmaTile Tile = mma_tiles[Index];
  extern __shared__ __align__(128) std::byte mma_shared[];
  static_assert(sizeof(MmaHeader<Tile>) == Tile.header_bytes());
  auto& header = *reinterpret_cast<MmaHeader<Tile>*>(mma_shared);
  const ptx::SharedAddress ring = ptx::shared_address(&header + 1);

  const int part = ptx::rank_in_cluster(), thread = threadIdx.x;
  const Origin origin = schedule.origin(ptx::cluster_index());
  const int first = split.starts[part], end = split.starts[part + 1];
  const int stage_bytes = Tile.stage_bytes(Format::of(job.weight));
  MmaLoader<Tile> loader(job, origin, first, end);

  loader.prefetch();
  if (ptx::warp_index() == 0) Exchange<Tile.warps()>::init(split, header.received);
  ptx::wait_for_previous_kernel();
  if (job.has_terms) header.terms.load(job, origin, {thread, MmaTile::threads});

  WarpProduct<Tile> product;
  if constexpr (Tile.is_quantized) {
    visit_levels(job.weight, [&]<Type Element, int Bits>() {
      run_ring<std::uint16_t>(ring, stage_bytes, end - first, loader, [&](ptx::SharedAddress stage) {
        product.template add_record<Element, Bits>(stage, job.weight.record().scales);
      });
    });
  } else {
    visit_weight_type(job.weight.type, [&]<class T>() {
      run_ring<BitsOf<T>>(ring, stage_bytes, end - first, loader,
                          [&](ptx::SharedAddress stage) { product.template add_slice<weight_type_of<T>>(stage); });
    });
  }

  const int warp = ptx::warp_index();
  const Exchange<Tile.warps()> exchange(split, {part, 1}, warp, ring, header.received);
  const WarpWriter<Tile.warps()> writer(job, origin, warp);
  const WarpSums sums(product);
  __syncthreads();  // Letters overwrite stages that other warps, and then other blocks, may still be reading.
  if (split.parts > 1) ptx::meet_cluster();
  exchange.add_up(sums, job.sums_are_integers);
  if (exchange.is_owner()) writer.write(sums, header.terms.view());
}

}  // namespace

void launch_mma(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  visit_tile<mma_tiles>(config, product.weight, [&]<std::size_t Index>() {
    constexpr MmaTile tile = mma_tiles[Index];
    const Schedule schedule(product, config, 2 * hardware.multiprocessors);
    const Split split(ceil_div(slices_of(product.weight), tile.depth()), config.split, tile.warps());
    const Grid grid{schedule.steps() * config.split, MmaTile::threads,
                    occupancy_of(config, Problem::of(product, Kernel::mma), hardware).shared_bytes, config.split};
    launch_overlapped<mma_kernel<Index>>(queue, hardware, grid, Job(product), schedule, split);
  });
}

int count_resident_clusters(int size, const Card& card) {
  allow_all_shared_memory<mma_kernel<0>>(card);
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(size * card.multiprocessors),
                                  .blockDim = dim3(MmaTile::threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(card.shared_bytes_per_block),
                                  .attrs = &cluster,
                                  .numAttrs = 1};
  int clusters = 0;
  const cudaError_t result = cudaOccupancyMaxActiveClusters(&clusters, mma_kernel<0>, &config);
  if (result == cudaErrorInvalidClusterSize) {  // A small card, or a slice of one, may not take the largest.
    cudaGetLastError();
    return 0;
  }
  check(result, "counting the GPU's clusters");
  return clusters;
}

bool mma_kernel_has_hopper_features() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, mma_kernel<0>), "looking for this GPU among SPMUL_CUDA_ARCHITECTURES");
  return attributes.ptxVersion >= 90;
}

}  // namespace spmul::cuda
