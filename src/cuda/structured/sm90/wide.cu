// Hopper's kernel for many tokens, where the time is that of the tensor cores and of feeding them.
//
// Blocks are persistent, so the pipeline refills during a tile's epilogue. A sparse instruction reads twice the x of a
// dense one in the same time, which L2 alone cannot supply. So the blocks of a cluster take neighbouring tiles, and
// each fetches a share of what they have in common and multicasts it. Here is a cluster of 2 x 2, with tiles of 256
// features:
//
//                    tokens 0-127     tokens 128-255
//                  +----------------+----------------+
//    features      | block 0        | block 2        |   Blocks 0 and 2 each fetch half of these features' values.
//    0-255         |   warpgroup 0  |   warpgroup 0  |   Each warpgroup sums two m-tiles of 64 features, over all of
//                  |   warpgroup 1  |   warpgroup 1  |   k, and writes the results.
//                  +----------------+----------------+
//    256-511       | block 1        | block 3        |   Blocks 0 and 1 each fetch half of their tokens' x.
//                  +----------------+----------------+
//
// Cluster c takes steps c, c + clusters, ... of the Schedule. A block's third warpgroup gives its registers to the
// other two. Its first warp is the producer, and the rest fetch the epilogue's operands.
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm90/producer.cuh"
#include "cuda/structured/sm90/wide_epilogue.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads = 384, consumer_threads = 256, operand_threads = 96;
constexpr int consumer_registers = 232, helper_registers = 40;
static_assert(consumer_threads * consumer_registers + (threads - consumer_threads) * helper_registers <= 65536,
              "a multiprocessor has 64K registers");

template <class Visit>
__device__ __forceinline__ void for_each_tile(const HopperJob& launch, ClusterPlace place, Visit visit) {
  const int clusters = ptx::cluster_count();
  std::uint32_t parity = 0;
#pragma unroll 1
  for (int step = place.cluster; step < launch.schedule.steps(); step += clusters, parity ^= 1) visit(step, parity);
}

template <HopperTile Tile>
__device__ __forceinline__ void produce(const HopperJob& launch, ClusterPlace place) {
  Producer<Tile> producer(launch, place);
  producer.prefetch(place.origin<Tile>(launch, place.cluster), 0, launch.split.starts[1]);
  for_each_tile(launch, place, [&](int step, std::uint32_t) {
    producer.load(place.origin<Tile>(launch, step), 0, launch.split.starts[1]);
  });
  producer.wait_for_peers();
}

template <HopperTile Tile>
__device__ __forceinline__ void fetch_operands(const HopperJob& launch, ClusterPlace place) {
  SharedHeader<Tile>& shared = shared_header<Tile>();
  ptx::wait_for_previous_kernel();
  for_each_tile(launch, place, [&](int step, std::uint32_t parity) {
    shared.operands_empty.wait(parity ^ 1);
    shared.operands.load(launch.job, place.origin<Tile>(launch, step),
                         static_cast<int>(threadIdx.x) - (threads - operand_threads), operand_threads);
    shared.operands_full.arrive();
  });
}

template <HopperTile Tile>
__device__ __forceinline__ void consume(const HopperJob& launch, ClusterPlace place, int warp) {
  SharedHeader<Tile>& shared = shared_header<Tile>();
  Consumer<Tile> consumer(launch, place, warp);
  ChunkWriter<Tile> writer(launch, warp);
  if (launch.store_buffers != 0 && threadIdx.x == 0) ptx::prefetch_map(launch.out);
  ptx::wait_for_previous_kernel();
  for_each_tile(launch, place, [&](int step, std::uint32_t parity) {
    consumer.multiply(launch.split.starts[1]);
    if (launch.job.has_epilogue) shared.operands_full.wait(parity);
    writer.write(place.origin<Tile>(launch, step));
    if (launch.job.has_epilogue) shared.operands_empty.arrive();
  });
  writer.finish();
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads, 1) wide_kernel(const __grid_constant__ HopperJob launch) {
  constexpr HopperTile Tile = wide_tiles[Index];
  static_assert(128 * Tile.consumers() == consumer_threads);
  ptx::declare_accumulators<Tile.sum_registers()>();

  SharedHeader<Tile>& shared = shared_header<Tile>();
  const ClusterPlace place(launch);
  const int warp = ptx::warp_index();

  if (warp == 0 && ptx::elect_one()) {
    shared.operands_full.init(operand_threads);
    shared.operands_empty.init(consumer_threads);
    shared.init_pipeline(launch);
  }
  if (launch.cluster_tiles() > 1) ptx::sync_cluster();
  __syncthreads();

  if (warp < consumer_threads / 32) {
    ptx::grow_registers<consumer_registers>();
    consume<Tile>(launch, place, warp);
  } else {
    ptx::shrink_registers<helper_registers>();
    if (warp > consumer_threads / 32) {
      if (launch.job.has_epilogue) fetch_operands<Tile>(launch, place);
    } else if (ptx::elect_one()) {
      produce<Tile>(launch, place);
    }
  }
}

}  // namespace

void launch_wide(Queue queue, const Product& product, const Config& config, int store_buffers, const Problem& problem) {
  const Hardware& hardware = *problem.hardware;
  const int cluster = config.cluster_size(), resident = hardware.resident_clusters.at(cluster);
  visit_tile<wide_tiles>(config, problem.weight, [&]<std::size_t Index>() {
    constexpr HopperTile tile = wide_tiles[Index];
    HopperJob launch(product, WeightBoxes<tile>::maps({product.weight}, config), problem.weight, config, tile, hardware,
                     resident * cluster);
    if (launch.job.can_store_through_tma(product.out)) launch.map_output(store_buffers);
    const Grid grid{std::min(launch.schedule.steps(), resident) * cluster, threads, hardware.shared_bytes_per_block,
                    cluster};
    launch_overlapped<wide_kernel<Index>>(queue, hardware, grid, launch);
  });
}

}  // namespace spmul::cuda
