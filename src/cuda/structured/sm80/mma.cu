// The kernel for compute capability 8.0 and up, which also takes whatever TMA cannot address.
//
// Every thread copies with cp.async, and every warp multiplies. With few tokens the warps of a block split k, which
// gives a small tile enough bytes in flight without a workspace. So do the blocks of a cluster, on cards that have
// them.
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/epilogue/split_k.cuh"
#include "cuda/structured/epilogue/warp_writer.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm80/fp32.cuh"
#include "cuda/structured/sm80/quantized.cuh"

namespace spmul::cuda {
namespace {

template <MmaTile Tile>
struct alignas(128) MmaHeader {
  ptx::Barrier received[WarpGrid::most_warps];
  TileOperands<Tile.features, Tile.tokens> operands;
};

/// The first iterations only load. `Bits` is as wide as an element of x.
template <class Bits, MmaTile Tile, class Multiply>
__device__ __forceinline__ void run_pipeline(ptx::SharedAddress first_stage, int stage_bytes, int k_stages,
                                             MmaLoader<Tile>& loader, Multiply multiply) {
  const ptx::SharedAddress last = first_stage + (Tile.stages - 1) * stage_bytes;
  ptx::SharedAddress stage = first_stage;
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int done = 1 - Tile.stages; done < k_stages; ++done) {
    ptx::wait_for_copies<Tile.stages - 2>();
    __syncthreads();
    loader.template load_next<Bits>(stage);
    stage = stage == last ? first_stage : stage + stage_bytes;
    if (k_stages - done <= Tile.stages + 2) ptx::let_next_kernel_start();  // As the last loads start.
    if (done >= 0) multiply(stage);
  }
}

template <std::size_t Index>
__global__ void __launch_bounds__(MmaTile::threads, mma_tiles[Index].blocks_by_registers())
    mma_kernel(const __grid_constant__ Job job, const __grid_constant__ Schedule schedule,
               const __grid_constant__ SplitK split, int stage_bytes) {
  constexpr MmaTile Tile = mma_tiles[Index];
  extern __shared__ __align__(128) std::byte mma_shared[];
  static_assert(sizeof(MmaHeader<Tile>) == Tile.header_bytes());
  auto& header = *reinterpret_cast<MmaHeader<Tile>*>(mma_shared);
  const ptx::SharedAddress first_stage = ptx::shared_address(&header + 1);

  const int part = ptx::rank_in_cluster(), thread = threadIdx.x;
  const std::optional<Origin> tile = Scheduler::only_step(job, schedule, ptx::cluster_index(), MmaTile::threads);
  if (!tile) return;
  const Origin origin = *tile;
  const int first = split.starts[part], end = split.starts[part + 1];
  MmaLoader<Tile> loader(job, origin, first, end);

  loader.prefetch();
  if (ptx::warp_index() == 0) SplitKReduction<Tile.warps()>::init(split, header.received);
  if (job.has_epilogue) header.operands.prefetch(job, origin, thread);

  std::conditional_t<Tile.splits_fp32, Fp32Product<Tile>, WarpProduct<Tile>> product;
  product.visit_multiply(job, first, [&]<class Bits>(auto multiply) {
    run_pipeline<Bits>(first_stage, stage_bytes, end - first, loader, multiply);
  });

  if (job.has_epilogue) header.operands.template load<MmaTile::threads>(job, origin, thread);
  const int warp = ptx::warp_index();
  const SplitKReduction<Tile.warps()> reduction(split, part, 1, warp, first_stage, header.received);
  const WarpWriter<Tile.warps()> writer(job, origin, warp);
  const WarpSums sums(product.tile);
  __syncthreads();  // Partial sums overwrite stages that other warps, and then other blocks, may still be reading.
  if (split.parts > 1) ptx::sync_cluster();
  reduction.add_up(sums, job.sums_are_integers);
  if (!reduction.is_owner()) return;
  if constexpr (Tile.splits_fp32) product.redo_sums_that_are_not_finite(job, origin);
  sums.scale_and_add_bias(job, writer.own_operands(header.operands.view(), warp));
  writer.write(sums);
}

}  // namespace

void launch_mma(Queue queue, const Product& product, const Choice& choice) {
  const Config& config = choice.config;
  const Hardware& hardware = *choice.problem.hardware;
  visit_tile<mma_tiles>(config, choice.problem.weight, [&]<std::size_t Index>() {
    constexpr MmaTile tile = mma_tiles[Index];
    const Schedule schedule(product, config, hardware, 2 * hardware.multiprocessors);
    const SplitK split(ceil_div(choice.problem.slices, tile.depth()), config.split, tile.warps());
    const Grid grid{schedule.most_steps * config.split, MmaTile::threads, choice.shared_bytes, config.split};
    launch_overlapped<mma_kernel<Index>>(queue, hardware, grid, Job(product), schedule, split,
                                         tile.stage_bytes(choice.problem.weight));
  });
}

}  // namespace spmul::cuda
