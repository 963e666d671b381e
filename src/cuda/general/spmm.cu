// Sparse x dense. A block takes one tile of the sparse matrix and one panel of the dense one's columns.
//
// `width` neighbouring lanes span the panel, with a pack of up to 16 bytes each, so a row of b is read in whole
// sectors. A segment goes to `ways` such groups within a warp, which take its entries in turn. The few segments that
// would hold up the block are put aside, and then shared by all of it.
#include <bit>

#include "cuda/general/tile.cuh"

namespace spmul::general::device {
namespace {

/// Rows of b that each thread has on their way from memory at once.
constexpr int loads_in_flight = 6;
/// Sharing a segment takes the block about as long as one way takes for this many entries.
constexpr int sharing_cost = 3 * loads_in_flight;
constexpr int most_put_aside = 16;
static_assert(most_put_aside * most_put_aside * sharing_cost >= most_tile_entries);
constexpr int warps = tile_threads / warp_size;

template <class T>
struct Sums {
  SumOf<T> elements[pack_size<T>];
};

template <class T>
struct Staged {
  std::int32_t columns[most_tile_entries];
  SumOf<T> values[most_tile_entries];
};

/// Threads beyond the end repeat the last entry, so that no branch parts the loads.
template <class T>
__device__ void stage_entries(const Tile& tile, Staged<T>& staged) {
  constexpr int at_once = 4;
  const std::int32_t* columns = tile.columns();
  const T* values = tile.values<T>();
#pragma unroll 1
  for (int first = threadIdx.x; first < tile.entries(); first += at_once * tile_threads) {
#pragma unroll
    for (int k = 0; k < at_once; ++k) {
      const int slot = first + k * tile_threads, i = min(slot, tile.entries() - 1);
      staged.columns[slot] = load_once(columns + i);
      staged.values[slot] = to_sum(load_once(values + i));
    }
  }
}

/// One pack of the sum of every `step`th entry's product, from `begin` on.
template <class Ring, class T>
__device__ Sums<T> accumulate(const Ring& ring, const Staged<T>& staged, int begin, int end, int step,
                              const DenseColumn& b) {
  using Bits = Word<sizeof(Pack<T>)>;
  Sums<T> sums;
#pragma unroll
  for (SumOf<T>& sum : sums.elements) sum = ring.identity();
  [[maybe_unused]] std::uint64_t truths = 0;
  for (; begin < end; begin += loads_in_flight * step) {
    // Beyond the end, zero meets zero. Skipping those steps would let the compiler put each load beside its use.
    Bits loaded[loads_in_flight]{};
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      const int i = begin + k * step;
      if (i < end) loaded[k] = b.load<Bits>(staged.columns[i]);
    }
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      const int i = begin + k * step;
      const SumOf<T> value = i < end ? staged.values[i] : SumOf<T>{};
      if constexpr (std::is_same_v<T, Bool>) {  // Unpacking bytes would take longer than loading them.
        truths |= bit_cast<std::uint64_t>(loaded[k]) & -std::uint64_t{value};
      } else {
        const auto pack = bit_cast<Pack<T>>(loaded[k]);
#pragma unroll
        for (int j = 0; j < pack_size<T>; ++j) {
          const SumOf<T> term = ring.multiply(value, to_sum(pack.elements[j]));
          // Only a plain sum is left alone by those zeros.
          sums.elements[j] = ring.add(sums.elements[j], Ring::is_arithmetic || i < end ? term : ring.identity());
        }
      }
    }
  }
  if constexpr (std::is_same_v<T, Bool>) {
#pragma unroll
    for (int j = 0; j < pack_size<T>; ++j) sums.elements[j] = (truths >> 8 * j & 0xff) != 0;
  }
  return sums;
}

template <class Ring, class T>
__device__ void add_across_lanes(const Ring& ring, Sums<T>& sums, int step, int end) {
  for (; step < end; step *= 2) {
#pragma unroll
    for (SumOf<T>& sum : sums.elements) sum = sum_across_lanes(sum, step, 2 * step, ring);
  }
}

template <class Ring>
__global__ void __launch_bounds__(tile_threads, resident_tiles)
    spmm_kernel(const __grid_constant__ TiledProduct product, int width, bool can_store_packs) {
  using T = typename Ring::Element;
  __shared__ Staged<T> staged;
  __shared__ Tile::Offsets offsets;
  __shared__ Sums<T> warp_sums[warps][warp_size];
  __shared__ std::uint16_t put_aside[most_put_aside];
  __shared__ int put_aside_count;
  const Tile tile(product);
  const Ring ring(product.algebra);
  const int thread = threadIdx.x;

  tile.start_staging(offsets);
  stage_entries(tile, staged);
  if (thread == 0) put_aside_count = 0;
  Tile::finish_staging();

  const View& out = product.scaling.out;
  const int width_shift = floor_log2(width), panel_col = blockIdx.y * width * pack_size<T>;
  const int col = panel_col + (thread & (width - 1)) * pack_size<T>;
  const bool has_columns = col < out.cols;
  const DenseColumn b(static_cast<const T*>(product.b.data) + col, product.b.row_stride);

  const int threads = max(width, tile.threads_per_segment()), shift = floor_log2(threads);
  const int ways = threads >> width_shift, way = (thread & (threads - 1)) >> width_shift;
  // At this length, one segment left to its ways takes as long as a tile full of them would take to share one by one.
  const int longest_squared = sharing_cost * ways * tile.entries();
  for (int first = 0; first < tile.segments(); first += tile_threads >> shift) {
    const int segment = first + (thread >> shift);
    const bool exists = segment < tile.segments() && has_columns;
    const auto [begin, end] = exists ? tile.span(offsets, segment) : Tile::Span{};
    const bool is_long = (end - begin) * (end - begin) > longest_squared;
    if (is_long && (thread & (threads - 1)) == 0) put_aside[atomicAdd(&put_aside_count, 1)] = segment;
    Sums<T> sums = accumulate(ring, staged, begin + way, is_long ? begin : end, ways, b);
    add_across_lanes(ring, sums, width, threads);
    if (!exists || is_long || way != 0) continue;

    if (can_store_packs && tile.is_whole_row(segment)) {
      Pack<T> pack;
#pragma unroll
      for (int j = 0; j < pack_size<T>; ++j) pack.elements[j] = from_sum<T>(sums.elements[j]);
      using Bits = Word<sizeof(pack)>;
      __stcs(reinterpret_cast<Bits*>(&out.at<T>(0, tile.row(segment), col)), bit_cast<Bits>(pack));
    } else {
#pragma unroll
      for (int j = 0; j < pack_size<T>; ++j) {
        if (col + j < out.cols) tile.store<T>(segment, col + j, sums.elements[j]);
      }
    }
  }
  __syncthreads();

  for (int i = 0; i < put_aside_count; ++i) {
    const int segment = put_aside[i];
    const auto [begin, end] = has_columns ? tile.span(offsets, segment) : Tile::Span{};
    Sums<T> sums = accumulate(ring, staged, begin + (thread >> width_shift), end, tile_threads >> width_shift, b);
    add_across_lanes(ring, sums, width, warp_size);
    warp_sums[thread / warp_size][thread % warp_size] = sums;
    __syncthreads();
    if (thread < width * pack_size<T> && panel_col + thread < out.cols) {
      SumOf<T> sum = ring.identity();
      for (const auto& lanes : warp_sums) {
        sum = ring.add(sum, lanes[thread / pack_size<T>].elements[thread % pack_size<T>]);
      }
      tile.store<T>(segment, panel_col + thread, sum);
    }
    __syncthreads();
  }
}

}  // namespace

void multiply_packed_rows(const Context& context, const TiledProduct& product) {
  const View& out = product.scaling.out;
  visit_ring(product.algebra, product.a.type, [&]<class Ring>() {
    using T = typename Ring::Element;
    const auto packs = static_cast<unsigned>(ceil_div(out.cols, pack_size<T>));
    const int width = std::min<int>(warp_size, std::bit_ceil(packs));
    const bool can_store_packs = product.scaling.is_plain() && is_in_packs(out);
    launch(context, spmm_kernel<Ring>, dim3(product.tiles, ceil_div(packs, width)), tile_threads, product, width,
           can_store_packs);
  });
}

}  // namespace spmul::general::device
