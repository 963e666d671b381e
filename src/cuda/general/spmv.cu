// Sparse x vector. A block first forms all of its tile's products, with no regard to rows, so that every load is
// coalesced and in flight together. Then it adds them up from shared memory.
#include "cuda/general/tile.cuh"

namespace spmul::general::device {
namespace {

constexpr int entries_per_thread = most_tile_entries / tile_threads;
/// A segment that would give each of its threads more terms than this is left to the whole warp.
constexpr int most_terms = 32;

template <class Sum>
struct Products {
  Sum slots[most_tile_entries + most_tile_entries / warp_size];

  /// The padding keeps rows whose length is a power of two from meeting in one bank.
  __device__ Sum& operator[](unsigned i) { return slots[i + i / warp_size]; }

  /// The total, on each of `threads` neighbouring lanes. The whole warp must call it.
  __device__ Sum add_up(int begin, int end, int threads) {
    Sum sum{};
#pragma unroll 4
    for (int i = begin + (threadIdx.x & (threads - 1)); i < end; i += threads) sum += (*this)[i];
    return sum_across_lanes(sum, 1, threads);
  }
};

template <class T>
__global__ void __launch_bounds__(tile_threads) spmv_kernel(const __grid_constant__ TiledProduct product) {
  using Sum = SumOf<T>;
  __shared__ Products<Sum> products;
  __shared__ Tile::Bounds bounds;
  const Tile tile(product);
  const int thread = threadIdx.x, col = blockIdx.y;
  const bool has_values = product.a.values != nullptr;

  std::int32_t columns[entries_per_thread];
  T values[entries_per_thread]{}, gathered[entries_per_thread];
#pragma unroll
  for (int k = 0; k < entries_per_thread; ++k) {
    const int i = k * tile_threads + thread;
    if (i < tile.entries()) columns[k] = load_once(tile.columns() + i);
    if (i < tile.entries() && has_values) values[k] = load_once(tile.values<T>() + i);
  }
  tile.stage(bounds);
#pragma unroll
  for (int k = 0; k < entries_per_thread; ++k) {
    if (k * tile_threads + thread < tile.entries()) gathered[k] = product.b.at<T>(0, columns[k], col);
  }
#pragma unroll
  for (int k = 0; k < entries_per_thread; ++k) {
    const int i = k * tile_threads + thread;
    if (i < tile.entries()) products[i] = has_values ? to_sum(values[k]) * to_sum(gathered[k]) : to_sum(gathered[k]);
  }
  __syncthreads();

  const int threads = tile.threads_per_segment(), shift = floor_log2(threads);
  const bool is_leader = (thread & (threads - 1)) == 0;
  for (int first = 0; first < tile.segments(); first += tile_threads >> shift) {
    const int segment = first + (thread >> shift);
    const bool exists = segment < tile.segments();
    const int begin = exists ? bounds[segment] : 0, end = exists ? bounds[segment + 1] : 0;
    const bool is_long = end - begin > most_terms * threads;
    Sum sum = products.add_up(begin, is_long ? begin : end, threads);
    for (unsigned waiting = __ballot_sync(whole_warp, is_long && is_leader); waiting != 0; waiting &= waiting - 1) {
      const int owner = __ffs(waiting) - 1;
      const Sum total =
          products.add_up(__shfl_sync(whole_warp, begin, owner), __shfl_sync(whole_warp, end, owner), warp_size);
      if (thread % warp_size == owner) sum = total;
    }
    if (exists && is_leader) tile.store<T>(segment, col, sum);
  }
}

}  // namespace

void multiply_columns(const Context& context, const TiledProduct& product) {
  visit_element_type(product.a.type, [&]<class T>() {
    launch(context, spmv_kernel<T>, dim3(product.tiles, product.b.cols), tile_threads, product);
  });
}

}  // namespace spmul::general::device
