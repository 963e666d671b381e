// Sparse x vector. A block first forms all of its tile's products, with no regard to rows, so that every load is
// coalesced and in flight together. Then it adds them up from shared memory.
#include "cuda/general/tile.cuh"

namespace spmul::general::device {
namespace {

/// A segment that would give each of its threads more terms than this is left to the whole warp.
constexpr int most_terms = 32;

/// The padding keeps rows whose length is a power of two from meeting in one bank.
constexpr unsigned padded(unsigned i) { return i + i / warp_size; }

template <class Sum>
struct Products {
  Sum slots[padded(most_tile_entries)];

  __device__ Sum& operator[](unsigned i) { return slots[padded(i)]; }

  /// The total, on each of `threads` neighbouring lanes. The whole warp must call it.
  template <class Ring>
  __device__ Sum add_up(const Ring& ring, int begin, int end, int threads) {
    Sum sum = ring.identity();
#pragma unroll 4
    for (int i = begin + (threadIdx.x & (threads - 1)); i < end; i += threads) sum = ring.add(sum, (*this)[i]);
    return sum_across_lanes(sum, 1, threads, ring);
  }
};

/// Threads beyond the end repeat the last entry, which costs less than a branch around each load.
template <int EntriesPerThread, class Ring>
__device__ void form_products(const Ring& ring, const TiledProduct& product, const Tile& tile,
                              Products<typename Ring::Sum>& products) {
  using T = typename Ring::Element;
  const std::int32_t* columns = tile.columns();
  const T* values = tile.values<T>();
  const DenseColumn b(&product.b.at<T>(0, 0, blockIdx.y), product.b.row_stride);
  const bool has_values = product.a.values != nullptr;
  std::int32_t rows[EntriesPerThread];
  T left[EntriesPerThread]{}, right[EntriesPerThread];
#pragma unroll
  for (int k = 0; k < EntriesPerThread; ++k) {
    const unsigned i = min(k * tile_threads + threadIdx.x, tile.entries() - 1U);
    rows[k] = load_once(columns + i);
    if (has_values) left[k] = load_once(values + i);
  }
#pragma unroll
  for (int k = 0; k < EntriesPerThread; ++k) right[k] = b.load<T>(rows[k]);
  SumOf<T>* mine = &products[threadIdx.x];
#pragma unroll
  for (int k = 0; k < EntriesPerThread; ++k) {
    mine[padded(k * tile_threads)] = has_values ? ring.multiply(to_sum(left[k]), to_sum(right[k])) : to_sum(right[k]);
  }
}

/// Memory is kept busy by the blocks that are loading while others add, so registers are capped to fit many.
template <class Ring, class T = typename Ring::Element>
__global__ void __launch_bounds__(tile_threads, sizeof(T) <= 4   ? 6
                                                : sizeof(T) == 8 ? 4
                                                                 : 2)
    spmv_kernel(const __grid_constant__ TiledProduct product) {
  using Sum = SumOf<T>;
  __shared__ Products<Sum> products;
  __shared__ Tile::Offsets offsets;
  const Tile tile(product);
  const Ring ring(product.algebra);
  const int thread = threadIdx.x, col = blockIdx.y;

  constexpr int few_per_thread = 3;
  tile.start_staging(offsets);
  if (tile.entries() > few_per_thread * tile_threads) {
    form_products<most_tile_entries / tile_threads>(ring, product, tile, products);
  } else if (tile.entries() > 0) {
    form_products<few_per_thread>(ring, product, tile, products);
  }
  Tile::finish_staging();

  const int threads = tile.threads_per_segment(), shift = floor_log2(threads);
  const bool is_leader = (thread & (threads - 1)) == 0;
  for (int first = 0; first < tile.segments(); first += tile_threads >> shift) {
    if (first + ((thread & -warp_size) >> shift) >= tile.segments()) break;
    const int segment = first + (thread >> shift);
    const bool exists = segment < tile.segments();
    const auto [begin, end] = exists ? tile.span(offsets, segment) : Tile::Span{};
    const bool is_long = end - begin > most_terms * threads;
    Sum sum = products.add_up(ring, begin, is_long ? begin : end, threads);
    for (unsigned waiting = __ballot_sync(whole_warp, is_long && is_leader); waiting != 0; waiting &= waiting - 1) {
      const int owner = __ffs(waiting) - 1;
      const Sum total =
          products.add_up(ring, __shfl_sync(whole_warp, begin, owner), __shfl_sync(whole_warp, end, owner), warp_size);
      if (thread % warp_size == owner) sum = total;
    }
    if (exists && is_leader) tile.store<T>(segment, col, sum);
  }
}

}  // namespace

void multiply_columns(const Context& context, const TiledProduct& product) {
  visit_ring(product.algebra, product.a.type, [&]<class Ring>() {
    launch(context, spmv_kernel<Ring>, dim3(product.tiles, product.b.cols), tile_threads, product);
  });
}

}  // namespace spmul::general::device
