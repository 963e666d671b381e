// Hopper's kernel for many tokens, where the time is that of the tensor cores and of feeding them.
//
// Blocks are persistent, so the ring refills during a tile's epilogue. A sparse instruction reads twice the x of a
// dense one in the same time, which L2 alone cannot supply: the blocks of a cluster fetch what they share once.
//
//   warpgroups 0, 1   multiply, and write the result
//   warpgroup 2       gives them its registers; its first warp fills the ring, and the rest fetch the epilogue's terms
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/dispatch/cost.hpp"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm90/consumer.cuh"
#include "cuda/structured/sm90/producer.cuh"
#include "cuda/structured/sm90/wide_epilogue.cuh"

namespace spmul::cuda {
namespace {

constexpr int threads = 384, consumer_threads = 256, term_threads = 96;
constexpr int consumer_registers = 232, helper_registers = 40;
static_assert(consumer_threads * consumer_registers + (threads - consumer_threads) * helper_registers <= 65536);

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
__device__ __forceinline__ void fetch_terms(const HopperJob& launch, ClusterPlace place) {
  SharedHeader<Tile>& shared = shared_header<Tile>();
  ptx::wait_for_previous_kernel();
  for_each_tile(launch, place, [&](int step, std::uint32_t parity) {
    shared.terms_empty.wait(parity ^ 1);
    shared.terms.load(launch.job, place.origin<Tile>(launch, step),
                      {static_cast<int>(threadIdx.x) - (threads - term_threads), term_threads});
    shared.terms_full.arrive();
  });
}

template <HopperTile Tile>
__device__ __forceinline__ void consume(const HopperJob& launch, ClusterPlace place, int warp) {
  SharedHeader<Tile>& shared = shared_header<Tile>();
  Consumer<Tile> consumer(launch, place, warp);
  ChunkWriter<Tile> writer(launch, warp);
  if (launch.slots != 0 && threadIdx.x == 0) ptx::prefetch_map(launch.out);
  ptx::wait_for_previous_kernel();
  for_each_tile(launch, place, [&](int step, std::uint32_t parity) {
    consumer.multiply(launch.split.starts[1]);
    if (launch.job.has_terms) shared.terms_full.wait(parity);
    writer.write(place.origin<Tile>(launch, step));
    if (launch.job.has_terms) shared.terms_empty.arrive();
  });
  writer.finish();
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads, 1) wide_kernel(const __grid_constant__ HopperJob launch) {
  constexpr HopperTile Tile = wide_tiles[Index];
  static_assert(128 * Tile.consumers() == consumer_threads);
  ptx::declare_accumulators<Consumer<Tile>::registers>();

  SharedHeader<Tile>& shared = shared_header<Tile>();
  const ClusterPlace place(launch);
  const int warp = ptx::warp_index();

  if (warp == 0 && ptx::elect_one()) {
    shared.terms_full.init(term_threads);
    shared.terms_empty.init(consumer_threads);
    shared.init_ring(launch);
  }
  if (launch.cluster_tiles() > 1) ptx::meet_cluster();
  __syncthreads();

  if (warp < consumer_threads / 32) {
    ptx::grow_registers<consumer_registers>();
    consume<Tile>(launch, place, warp);
  } else {
    ptx::shrink_registers<helper_registers>();
    if (warp > consumer_threads / 32) {
      if (launch.job.has_terms) fetch_terms<Tile>(launch, place);
    } else if (ptx::elect_one()) {
      produce<Tile>(launch, place);
    }
  }
}

void launch_once(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  visit_tile<wide_tiles>(config, product.weight, [&]<std::size_t Index>() {
    constexpr HopperTile tile = wide_tiles[Index];
    const int cluster = config.cluster_features * config.cluster_tokens;
    const int resident = hardware.resident_clusters.at(cluster);
    HopperJob launch(product, config, tile, hardware, resident * cluster);
    if (can_store_through_tma(product)) {
      launch.map_output(wide_slots(tile, Format::of(product.weight), config.stages, hardware.shared_bytes_per_block));
    }
    const Grid grid{std::min(launch.schedule.steps(), resident) * cluster, threads, hardware.shared_bytes_per_block,
                    cluster};
    launch_overlapped<wide_kernel<Index>>(queue, hardware, grid, launch);
  });
}

}  // namespace

void launch_wide(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  const std::int64_t tail = tail_tokens(config, Problem::of(product, Kernel::wide), hardware),
                     head = product.tokens() - tail;
  launch_once(queue, product.for_tokens(0, head), config, hardware);
  if (tail > 0) launch_once(queue, product.for_tokens(head, tail), tail_config, hardware);
}

}  // namespace spmul::cuda
