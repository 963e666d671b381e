// Dense x dense, at the entries of a pattern. A block takes one tile of the pattern, so long rows are shared out.
//
// `width` neighbouring lanes span a row of each factor, a pack at a time, and take four neighbouring entries at once.
// Those mostly share their row of a, which is then loaded once, so the time goes to fetching the rows of b.
#include <bit>

#include "cuda/general/operations.hpp"
#include "cuda/general/slabs.hpp"
#include "cuda/general/tile.cuh"

namespace spmul::general::device {
namespace {

constexpr int at_once = 4;
/// One block more than for the other products keeps more rows of b in flight, but the other types need the registers.
template <class T>
constexpr int resident_blocks = resident_tiles + (sizeof(T) == 4 ? 1 : 0);

/// One load from shared memory brings a group's four.
template <class Index>
struct alignas(at_once * sizeof(Index)) Four {
  Index indices[at_once];
};

struct Places {
  Four<std::int32_t> columns[most_tile_entries / at_once];
  Four<std::uint16_t> segments[most_tile_entries / at_once];
};

/// Slots beyond the end repeat the last entry, so that no branch parts the loads. The tile must have an entry.
__device__ void stage_places(const Tile& tile, Tile::Offsets& offsets, Places& places) {
  tile.start_staging(offsets);
  const std::int32_t* columns = tile.columns();
  const int last = tile.entries() - 1;
#pragma unroll
  for (int k = 0; k < most_tile_entries / tile_threads; ++k) {
    const int slot = k * tile_threads + threadIdx.x;
    places.columns[slot / at_once].indices[slot % at_once] = load_once(columns + min(slot, last));
  }
  Tile::finish_staging();
  for (int first = 0; first <= last; first += tile_threads) {
    const int slot = first + threadIdx.x, i = min(slot, last);
    const auto has_begun = [&](int segment) { return tile.span(offsets, segment).begin <= i; };
    places.segments[slot / at_once].indices[slot % at_once] = first_failing(1, tile.segments(), has_begun) - 1;
  }
  __syncthreads();
}

/// Lanes that differ in the bit `step` each add up one of two sums. That takes one shuffle, and not one for each sum.
template <class Sum>
__device__ Sum add_one_of(Sum first, Sum second, int step) {
  const bool keeps_second = (threadIdx.x & step) != 0;
  return (keeps_second ? second : first) + from_partner(keeps_second ? first : second, step);
}

/// The pattern is product.a, and the factors are `left` and product.b.
template <class T>
__global__ void __launch_bounds__(tile_threads, resident_blocks<T>)
    sddmm_kernel(const __grid_constant__ TiledProduct product, const __grid_constant__ View left, T* values,
                 int width) {
  using Bits = Word<sizeof(Pack<T>)>;
  __shared__ Places places;
  __shared__ Tile::Offsets offsets;
  const Tile tile(product);
  if (tile.entries() == 0) return;
  stage_places(tile, offsets, places);

  const int shift = floor_log2(width), lane = threadIdx.x & (width - 1);
  const auto packs = static_cast<int>(left.cols / pack_size<T>);
  values += tile.first_position();
  for (int first = 0; first * at_once < tile.entries(); first += tile_threads >> shift) {
    const int group = first + (threadIdx.x >> shift);
    const auto& columns = places.columns[group].indices;
    const auto& segments = places.segments[group].indices;
    SumOf<T> sums[at_once]{};
#pragma unroll 1
    for (int pack = lane; pack < packs && group * at_once < tile.entries(); pack += width) {
      const DenseColumn a(static_cast<const T*>(left.data) + pack * pack_size<T>, left.row_stride);
      const DenseColumn b(static_cast<const T*>(product.b.data) + pack * pack_size<T>, product.b.row_stride);
      Bits of_b[at_once];
#pragma unroll
      for (int k = 0; k < at_once; ++k) of_b[k] = b.load<Bits>(columns[k]);
      Bits of_a = a.load<Bits>(tile.row(segments[0]));
      const auto add = [&](int k) {
        const auto x = bit_cast<Pack<T>>(of_a), y = bit_cast<Pack<T>>(of_b[k]);
#pragma unroll
        for (int j = 0; j < pack_size<T>; ++j) sums[k] += to_sum(x.elements[j]) * to_sum(y.elements[j]);
      };
      if (segments[at_once - 1] == segments[0]) {
#pragma unroll
        for (int k = 0; k < at_once; ++k) add(k);
      } else {
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
          if (k > 0 && segments[k] != segments[k - 1]) of_a = a.load<Bits>(tile.row(segments[k]));
          add(k);
        }
      }
    }
    const SumOf<T> mine = add_one_of(add_one_of(sums[0], sums[1], 1), add_one_of(sums[2], sums[3], 1), 2);
    const SumOf<T> sum = sum_across_lanes(mine, at_once, width);
    if (const int i = group * at_once + lane; lane < at_once && i < tile.entries()) values[i] = from_sum<T>(sum);
  }
}

View in_packs(const Context& context, const View& view, Buffer& memory) {
  if (view.is_empty() || is_in_packs(view)) return view;
  const int size = size_of(view.type);
  memory = Buffer(context, view.rows * round_up(view.cols, pack_elements(size)), size);
  return repack(context, view, memory.data());
}

}  // namespace

void sample_dense(const Context& context, const Sampling<View>& sampling, const Analysis& analysis) {
  const auto& tiling = static_cast<const Tiling&>(analysis);
  Buffer a_copy, b_copy;
  const View a = in_packs(context, sampling.a, a_copy);
  const TiledProduct product{.a = sampling.pattern,
                             .b = in_packs(context, sampling.b, b_copy),
                             .cuts = tiling.cuts.data<Cut>(),
                             .low_offsets = tiling.low_offsets.data<std::uint16_t>()};
  visit_element_type(a.type, [&]<class T>() {
    const auto packs = static_cast<unsigned>(a.cols / pack_size<T>);
    const auto width = static_cast<int>(std::clamp<unsigned>(std::bit_ceil(packs), at_once, warp_size));
    launch(context, sddmm_kernel<T>, tiling.tiles, tile_threads, product, a, static_cast<T*>(sampling.values), width);
  });
}

}  // namespace spmul::general::device
