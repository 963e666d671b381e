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
// other two. Its first warp is the producer, the next fetches the epilogue's operands, and two store the results.
//
// Both warpgroups leave the tensor cores idle while they finish a tile, which matters when k is short. Then they can
// take turns instead, at the price of smaller tiles, which fetch more for each product:
//
//    warpgroup 0   | multiply tile 0 | finish 0 |      | multiply tile 2 | finish 2 |
//    warpgroup 1                     | multiply tile 1 | finish 1 |      | multiply tile 3 |
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm90/producer.cuh"
#include "cuda/structured/sm90/wide_epilogue.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads = 384, consumer_threads = 256, operand_threads = 32;
constexpr int producer_warp = consumer_threads / 32, operand_warp = producer_warp + 1,
              first_store_warp = operand_warp + 1;
constexpr int consumer_registers = 232, helper_registers = 40;
static_assert(consumer_threads * consumer_registers + (threads - consumer_threads) * helper_registers <= 65536,
              "a multiprocessor has 64K registers");

template <HopperTile Tile>
__device__ __forceinline__ void produce(const HopperJob& launch, ClusterPlace place) {
  Scheduler scheduler(launch.job, launch.schedule, place.cluster);
  if (!ptx::elect_one()) return;
  Producer<Tile> producer(launch, place);
  const int clusters = ptx::cluster_count();
#pragma unroll 1
  for (int step = place.cluster; step < scheduler.steps(); step += clusters) {
    const Origin origin = place.origin<Tile>(launch.job, scheduler.origin(step));
    if (step == place.cluster) producer.prefetch(origin, 0, launch.split.starts[1]);
    producer.load(origin, 0, launch.split.starts[1]);
  }
  producer.wait_for_peers();
}

template <HopperTile Tile>
__device__ __forceinline__ void fetch_operands(const HopperJob& launch, ClusterPlace place) {
  SharedHeader<Tile>& shared = shared_header<Tile>();
  Scheduler scheduler(launch.job, launch.schedule, place.cluster);
  const int thread = static_cast<int>(threadIdx.x % operand_threads), clusters = ptx::cluster_count();
  if (!launch.job.is_grouped()) {
    const Origin first = place.origin<Tile>(launch.job, scheduler.origin(place.cluster));
    for (int i = thread; i < Tile.features; i += operand_threads) shared.operands.prefetch(launch.job, first, i);
  }
  ptx::wait_for_previous_kernel();
  std::uint32_t parity = 0;
#pragma unroll 1
  for (int step = place.cluster; step < scheduler.steps(); step += clusters, parity ^= 1) {
    const Origin origin = place.origin<Tile>(launch.job, scheduler.origin(step));
    shared.operands_empty.wait(parity ^ 1);
    shared.operands.template load<operand_threads>(launch.job, origin, thread);
    shared.operands_full[Tile.takes_turns() ? parity : 0].arrive();
  }
}

/// The steps whose tiles a consumer warpgroup works on.
template <HopperTile Tile>
struct Share {
  int first, stride;

  __device__ __forceinline__ Share(ClusterPlace place, int warpgroup)
      : first(place.cluster + (Tile.takes_turns() ? warpgroup * ptx::cluster_count() : 0)),
        stride((Tile.takes_turns() ? 2 : 1) * ptx::cluster_count()) {}
};

template <HopperTile Tile>
__device__ __forceinline__ void store_results(const HopperJob& launch, ClusterPlace place, int warpgroup) {
  const Share<Tile> share(place, warpgroup);
  Scheduler scheduler(launch.job, launch.schedule, share.first);
  const auto serve_tiles = [&](auto server) {
#pragma unroll 1
    for (int step = share.first; step < scheduler.steps(); step += share.stride)
      server.serve(place.origin<Tile>(launch.job, scheduler.origin(step)));
  };
  launch.job.adds == Job::Adds::nothing ? serve_tiles(StoreWarp<Tile, false>(launch, warpgroup))
                                        : serve_tiles(StoreWarp<Tile, true>(launch, warpgroup));
}

template <HopperTile Tile>
__device__ __forceinline__ void consume(const HopperJob& launch, ClusterPlace place, int warp) {
  SharedHeader<Tile>& shared = shared_header<Tile>();
  const Job& job = launch.job;
  const int turn = Tile.takes_turns() ? warp / 4 : 0, stages = launch.split.starts[1];
  const auto [first, stride] = Share<Tile>(place, turn);
  Scheduler scheduler(job, launch.schedule, first);
  scheduler.fill_other_tokens(static_cast<int>(threadIdx.x), consumer_threads);
  Consumer<Tile> consumer(launch, place, warp);
  ChunkWriter<Tile> writer(launch, warp);
  ptx::wait_for_previous_kernel();
  std::uint32_t parity = 0;
#pragma unroll 1
  for (int step = first; step < scheduler.steps(); step += stride, parity ^= 1) {
    if constexpr (Tile.takes_turns()) {
      if (step != place.cluster) consumer.skip(stages);
      shared.turn[turn].wait(parity ^ turn ^ 1);  // The first warpgroup does not wait for its first turn.
    }
    consumer.multiply(stages);

    Accumulators<Tile> accumulators;
    const WarpSums sums(accumulators);
    if (job.has_epilogue) shared.operands_full[turn].wait(parity);
    sums.scale_and_add_bias(job, WarpWriter<Tile.warps()>::own_operands(shared.operands.view(), warp));
    if (job.has_epilogue) shared.operands_empty.arrive();
    writer.write(sums, [&] { return place.origin<Tile>(job, scheduler.origin(step)); });
  }
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads, 1) wide_kernel(const __grid_constant__ HopperJob launch) {
  constexpr HopperTile Tile = wide_tiles[Index];
  static_assert(Tile.takes_turns() || 128 * Tile.consumers() == consumer_threads);
  ptx::declare_accumulators<Tile.sum_registers()>();

  SharedHeader<Tile>& shared = shared_header<Tile>();
  const ClusterPlace place(launch);
  const int warp = ptx::warp_index();

  if (warp == 0 && ptx::elect_one()) {
    for (ptx::Barrier& turn : shared.turn) turn.init(4);
    for (ptx::Barrier& full : shared.operands_full) full.init(operand_threads);
    shared.operands_empty.init(128 * Tile.consumers());
    StoreRing<Tile>::init();
    shared.init_pipeline(launch);
  }
  if (launch.cluster_tiles() > 1) ptx::sync_cluster();
  __syncthreads();

  if (warp < producer_warp) {
    ptx::grow_registers<consumer_registers>();
    consume<Tile>(launch, place, warp);
  } else {
    ptx::shrink_registers<helper_registers>();
    if (warp >= first_store_warp) {
      if (launch.store_buffers != 0) store_results<Tile>(launch, place, warp - first_store_warp);
    } else if (warp == operand_warp) {
      if (launch.job.has_epilogue) fetch_operands<Tile>(launch, place);
    } else {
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
    HopperJob launch(product, WeightBoxes<tile>::maps({product.weight}, config, product.epilogue.is_gated()),
                     problem.weight, config, tile, hardware, resident * cluster);
    if (store_buffers > 0)
      launch.map_output(store_buffers, tile.pipeline_bytes(problem.weight, config.stages) - tile.header_bytes());
    const Grid grid{std::min(launch.schedule.most_steps, resident) * cluster, threads, hardware.shared_bytes_per_block,
                    cluster};
    launch_overlapped<wide_kernel<Index>>(queue, hardware, grid, launch);
  });
}

}  // namespace spmul::cuda
