// Hopper's kernel for few tokens, where the time is that of reading the weight.
//
// A block takes one tile. To keep every multiprocessor reading when tiles are few, the blocks of a cluster split k and
// add up through each other's shared memory, so there is no workspace and no atomic. Here is a tile of 64 features,
// split two ways. Each warp of the consumer warpgroup holds 16 features' sums for all the tile's tokens:
//
//                  first half of k   second half of k
//                +-----------------+-----------------+
//    features 0  | block 0, warp 0 <-  1, warp 0     |   An arrow points at the owner of those features. It receives
//            16  |       0, warp 1 <-  1, warp 1     |   the other warp's partial sums, adds them to its own, runs the
//            32  |       0, warp 2  -> 1, warp 2     |   epilogue and writes the results.
//            48  |       0, warp 3  -> 1, warp 3     |
//                +-----------------+-----------------+
//
// A tile of 128 features has two consumer warpgroups, or one if it is gated. One more warp is the producer, which fills
// the pipeline by TMA.
#include "cuda/structured/epilogue/split_k.cuh"
#include "cuda/structured/epilogue/warp_writer.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm90/producer.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads_of(HopperTile tile) { return 32 * (tile.warps().size() + 1); }

/// If the split-k buffer lies over the stages, the cluster needs one more barrier before partial sums are sent.
__device__ __forceinline__ bool buffer_reuses_stages(const HopperJob& launch) {
  return launch.config.split > 1 && launch.split_k_offset == 0;
}

template <HopperTile Tile>
__device__ __forceinline__ void produce(const HopperJob& launch, ClusterPlace place, Origin origin) {
  const bool has_peers = launch.cluster_tiles() > 1;
  Producer<Tile> producer(launch, place);
  if (has_peers) ptx::wait_for_cluster();
  if (ptx::elect_one()) producer.load(origin, launch.split.starts[place.part], launch.split.starts[place.part + 1]);
  __syncwarp();
  if (!has_peers && launch.config.split > 1) ptx::wait_for_cluster();
  if (buffer_reuses_stages(launch)) ptx::sync_cluster();
  if (has_peers && ptx::elect_one()) producer.wait_for_peers();
}

template <HopperTile Tile>
__device__ __forceinline__ void consume(const HopperJob& launch, ClusterPlace place, Origin origin, int warp) {
  constexpr int threads = 32 * Tile.warps().size();
  SharedHeader<Tile>& shared = shared_header<Tile>();
  const Job& job = launch.job;
  Consumer<Tile> consumer(launch, place, warp);
  const SplitKReduction<Tile.warps()> reduction(launch.split, place.part, launch.cluster_tiles(), warp,
                                                shared.stages() + launch.split_k_offset, shared.received);
  const WarpWriter<Tile.warps()> writer(job, origin, warp);
  if (job.has_epilogue) shared.operands.prefetch(job, origin, static_cast<int>(threadIdx.x));
  if (launch.config.cluster_size() > 1) ptx::wait_for_cluster();
  if (job.has_epilogue) {
    ptx::wait_for_previous_kernel();
    shared.operands.template load<threads>(job, origin, static_cast<int>(threadIdx.x));
    ptx::sync_threads<threads>(1);
  }
  consumer.multiply(launch.split.starts[place.part + 1] - launch.split.starts[place.part]);
  ptx::wait_for_previous_kernel();

  Accumulators<Tile> accumulators;
  const WarpSums sums(accumulators);
  if (buffer_reuses_stages(launch)) ptx::sync_cluster();
  reduction.add_up(sums, job.sums_are_integers);
  if (!reduction.is_owner()) return;
  sums.scale_and_add_bias(job, writer.own_operands(shared.operands.view(), warp));
  writer.write(sums);
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads_of(narrow_tiles[Index]), narrow_tiles[Index].blocks_by_registers)
    narrow_kernel(const __grid_constant__ HopperJob launch) {
  constexpr HopperTile Tile = narrow_tiles[Index];
  ptx::declare_accumulators<Tile.sum_registers()>();

  SharedHeader<Tile>& shared = shared_header<Tile>();
  const ClusterPlace place(launch);
  const auto step = Scheduler::only_step(launch.job, launch.schedule, place.cluster, threads_of(Tile));
  if (!step) return;
  const Origin origin = place.origin<Tile>(launch.job, *step);
  const int warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_one()) shared.init_pipeline(launch);
  if (warp == 1) SplitKReduction<Tile.warps()>::init(launch.split, shared.received);
  if (warp == Tile.warps().size() && ptx::elect_one()) {
    Producer<Tile>(launch, place)
        .prefetch(origin, launch.split.starts[place.part], launch.split.starts[place.part + 1]);
  }
  // Each warp waits only when it is about to need another block's barriers.
  if (launch.config.cluster_size() > 1) ptx::arrive_in_cluster();
  __syncthreads();
  warp == Tile.warps().size() ? produce<Tile>(launch, place, origin) : consume<Tile>(launch, place, origin, warp);
}

}  // namespace

void launch_narrow(Queue queue, const Product& product, const Choice& choice) {
  const Config& config = choice.config;
  const Hardware& hardware = *choice.problem.hardware;
  visit_tile<narrow_tiles>(config, choice.problem.weight, [&]<std::size_t Index>() {
    constexpr HopperTile tile = narrow_tiles[Index];
    HopperJob launch(product, WeightBoxes<tile>::maps({product.weight}, config, product.epilogue.is_gated()),
                     choice.problem.weight, config, tile, hardware, hardware.multiprocessors);
    launch.split_k_offset = choice.split_k_offset;
    const int cluster = config.cluster_size();
    const Grid grid{launch.schedule.most_steps * cluster, threads_of(tile), choice.shared_bytes, cluster};
    launch_overlapped<narrow_kernel<Index>>(queue, hardware, grid, launch);
  });
}

}  // namespace spmul::cuda
