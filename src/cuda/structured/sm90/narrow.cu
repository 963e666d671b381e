// Hopper's kernel for few tokens, where the time is that of reading the weight.
//
// A block takes one tile. To keep every multiprocessor reading when tiles are few, the blocks of a cluster split k and
// add up through each other's shared memory, so there is no workspace and no atomic.
//
//   consumer warpgroups   multiply, then run the epilogue
//   one more warp         fills the ring through TMA
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/dispatch/occupancy.hpp"
#include "cuda/structured/epilogue/split_k.cuh"
#include "cuda/structured/epilogue/warp_writer.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm90/consumer.cuh"
#include "cuda/structured/sm90/producer.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads_of(HopperTile tile) { return 32 * (tile.warps().size() + 1); }

/// The cluster then meets once more, before anything is sent.
__device__ __forceinline__ bool inbox_reuses_stages(const HopperJob& launch) {
  return launch.config.split > 1 && launch.inbox_offset == 0;
}

template <HopperTile Tile>
__device__ __forceinline__ void produce(const HopperJob& launch, ClusterPlace place, Origin origin) {
  const bool has_peers = launch.cluster_tiles() > 1;
  Producer<Tile> producer(launch, place);
  if (has_peers) ptx::wait_for_cluster();
  if (ptx::elect_one()) producer.load(origin, launch.split.starts[place.part], launch.split.starts[place.part + 1]);
  __syncwarp();
  if (!has_peers && launch.config.split > 1) ptx::wait_for_cluster();
  if (inbox_reuses_stages(launch)) ptx::meet_cluster();
  if (has_peers && ptx::elect_one()) producer.wait_for_peers();
}

template <HopperTile Tile>
__device__ __forceinline__ void consume(const HopperJob& launch, ClusterPlace place, Origin origin, int warp) {
  static_assert(Tile.bands() == 1);
  constexpr int threads = 32 * Tile.warps().size();
  SharedHeader<Tile>& shared = shared_header<Tile>();
  const Job& job = launch.job;
  Consumer<Tile> consumer(launch, place, warp);
  const Exchange<Tile.warps()> exchange(launch.split, {place.part, launch.cluster_tiles()}, warp,
                                        shared.stages() + launch.inbox_offset, shared.received);
  const WarpWriter<Tile.warps()> writer(job, origin, warp);
  if (launch.config.cluster_size() > 1) ptx::wait_for_cluster();
  ptx::wait_for_previous_kernel();
  if (job.has_terms) {
    shared.terms.load(job, origin, {static_cast<int>(threadIdx.x), threads});
    ptx::sync_threads<threads>(1);
  }
  consumer.multiply(launch.split.starts[place.part + 1] - launch.split.starts[place.part]);

  Accumulators<Tile> accumulators;
  const WarpSums sums(accumulators);
  if (inbox_reuses_stages(launch)) ptx::meet_cluster();
  exchange.add_up(sums, job.sums_are_integers);
  if (exchange.is_owner()) writer.write(sums, shared.terms.view());
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads_of(narrow_tiles[Index]), narrow_tiles[Index].blocks_by_registers())
    narrow_kernel(const __grid_constant__ HopperJob launch) {
  constexpr HopperTile Tile = narrow_tiles[Index];
  ptx::declare_accumulators<Consumer<Tile>::registers>();

  SharedHeader<Tile>& shared = shared_header<Tile>();
  const ClusterPlace place(launch);
  const Origin origin = place.origin<Tile>(launch, place.cluster);
  const int warp = ptx::warp_index();
  if (warp == 0 && ptx::elect_one()) shared.init_ring(launch);
  if (warp == 1) Exchange<Tile.warps()>::init(launch.split, shared.received);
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

void launch_narrow(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  visit_tile<narrow_tiles>(config, product.weight, [&]<std::size_t Index>() {
    constexpr HopperTile tile = narrow_tiles[Index];
    HopperJob launch(product, config, tile, hardware, hardware.multiprocessors);
    const Occupancy occupancy = occupancy_of(config, Problem::of(product, Kernel::narrow), hardware);
    int shared_bytes = shared_bytes_of(config, Format::of(product.weight));
    // An inbox of its own spares the cluster a meeting, which is worth less than a resident block.
    if (const int inbox = tile.warps().inbox_bytes(config.split);
        hardware.blocks_that_fit(shared_bytes + inbox) >= occupancy.resident) {
      launch.inbox_offset = shared_bytes - tile.header_bytes();
      shared_bytes += inbox;
    }
    const int cluster = config.cluster_size();
    const Grid grid{launch.schedule.steps() * cluster, threads_of(tile), std::max(shared_bytes, occupancy.shared_bytes),
                    cluster};
    launch_overlapped<narrow_kernel<Index>>(queue, hardware, grid, launch);
  });
}

}  // namespace spmul::cuda
