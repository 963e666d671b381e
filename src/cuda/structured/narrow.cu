// Hopper's kernel for few tokens, where the time is that of reading the weight.
//
// A block takes one tile. To keep every multiprocessor reading when tiles are few, the blocks of a cluster split k and
// add up through each other's shared memory, so there is no workspace and no atomic.
//
//   consumer warpgroups   multiply, then run the epilogue
//   one more warp         fills the ring through TMA
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/hopper_consumer.cuh"
#include "cuda/structured/hopper_producer.cuh"
#include "cuda/structured/launch.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads_of(HopperTile tile) { return 128 * tile.consumers() + 32; }

template <HopperTile Tile>
__device__ __forceinline__ void stage_sums(const Job& job, int first_feature) {
  const StagedTile<Tile.features, Tile.tokens> staged(job);
  unrolled<Tile.accumulators() / 4>([&](auto fragment) {
    constexpr int band = fragment / (Tile.tokens / 8), token = fragment % (Tile.tokens / 8) * 8, i = 4 * fragment;
    const std::uint32_t sums[] = {ptx::accumulator<i>(), ptx::accumulator<i + 1>(), ptx::accumulator<i + 2>(),
                                  ptx::accumulator<i + 3>()};
    staged.store_fragment(shared_header<Tile>().stages(), first_feature + band * metadata::band_rows, token, sums);
  });
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads_of(narrow_tiles[Index]), narrow_tiles[Index].blocks_by_registers())
    narrow_kernel(const __grid_constant__ HopperJob launch) {
  constexpr HopperTile Tile = narrow_tiles[Index];
  constexpr int consumer_threads = 128 * Tile.consumers();
  ptx::declare_accumulators<Consumer<Tile>::registers>();

  SharedHeader<Tile>& shared = shared_header<Tile>();
  const Job& job = launch.job;
  const ClusterPlace place(launch);
  const Origin origin = place.origin<Tile>(launch, place.cluster);
  const int split = launch.config.split;
  const int first = launch.split.starts[place.part], end = launch.split.starts[place.part + 1];
  const int warp = ptx::warp_index();
  const bool is_producer = warp == consumer_threads / 32;

  ptx::let_next_kernel_start();
  if (warp == 0) shared.init_ring(launch);
  if (is_producer && ptx::elect_one()) {
    Producer<Tile>(launch, place).prefetch(origin, first);
  }
  if (launch.cluster_tiles() > 1) ptx::meet_cluster();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (is_producer) {
    if (ptx::elect_one()) Producer<Tile>(launch, place).load(origin, first, end);
    __syncwarp();
  } else {
    if (job.has_terms) shared.terms.load(job, origin, {static_cast<int>(threadIdx.x), consumer_threads});
    Consumer<Tile> consumer(launch, place, warp);
    consumer.multiply(end - first);
    ptx::sync_threads<consumer_threads>(1);  // The sums overwrite stages that other warps may still be reading.
    stage_sums<Tile>(job, consumer.first_feature() + warp % 4 * 16);
  }

  ptx::sync_cluster(launch.config.cluster_size());
  if (!is_producer) {
    const Team team{place.part * consumer_threads + static_cast<int>(threadIdx.x), split * consumer_threads};
    const int first_rank = place.feature + place.token * launch.config.cluster_features;
    finish_tile<Tile.features, Tile.tokens, Card::max_cluster>(
        job, shared.terms.from(0, 0), origin, team, split, [&](int part, int word) {
          return ptx::load_from_block(first_rank + part * launch.cluster_tiles(),
                                      ptx::shared_address(shared.stages() + word));
        });
  }
  if (split > 1) ptx::meet_cluster();  // The others may still be reading this block's sums.
}

}  // namespace

void launch_narrow(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  visit_tile<narrow_tiles>(config, product.weight, [&]<std::size_t Index>() {
    constexpr HopperTile tile = narrow_tiles[Index];
    const HopperJob launch(product, config, tile, hardware.multiprocessors);
    const int cluster = config.cluster_size();
    const Grid grid{launch.schedule.steps() * cluster, threads_of(tile),
                    narrow_shared_bytes(tile, Format::of(product.weight), config.stages), cluster};
    launch_overlapped<narrow_kernel<Index>>(queue, hardware, grid, launch);
  });
}

}  // namespace spmul::cuda
