// One kernel measures the tiles, and after a scan another fills them. In both, a block takes a tile.
#include "cuda/general/launch.cuh"
#include "cuda/general/primitives.hpp"
#include "cuda/general/search.hpp"
#include "cuda/general/tensor_cores/pack.hpp"

namespace spmul::general::device::bitmap {
namespace {

/// The entries that one row has in a tile.
struct Run {
  std::int64_t begin = 0;
  int length = 0;
};

/// For the block's tile, and the row of it that has the thread's number.
__device__ Run find_run(const Csr& matrix) {
  const auto slices = static_cast<unsigned>(count_slices(matrix));
  const std::int64_t row = std::int64_t{blockIdx.x / slices} * strip_rows + threadIdx.x;
  if (row >= matrix.rows) return {};
  const std::int32_t* columns = matrix.columns + matrix.offsets[row];
  const int length = static_cast<int>(matrix.length(row)), first_col = blockIdx.x % slices * slice_cols;
  const int begin = first_failing(0, length, [&](int i) { return columns[i] < first_col; });
  const int end =
      first_failing(begin, min(length, begin + slice_cols), [&](int i) { return columns[i] < first_col + slice_cols; });
  return {matrix.offsets[row] + begin, end - begin};
}

__global__ void __launch_bounds__(strip_rows) measure_tiles(Csr matrix, std::int64_t* sizes) {
  __shared__ int entries;
  if (threadIdx.x == 0) entries = 0;
  __syncthreads();
  atomicAdd(&entries, find_run(matrix).length);
  __syncthreads();
  if (threadIdx.x == 0) sizes[blockIdx.x] = tile_bytes(entries);
}

struct Row {
  const std::uint16_t* values;
  std::uint64_t columns;  ///< A bit for each.
};

/// A warp writes its part of the header, and its values from `start` bytes into the tile.
__device__ void write_rows(const Row* rows, int warp, int start, std::byte* tile) {
  auto& header = *reinterpret_cast<Header*>(tile);
  auto* values = reinterpret_cast<std::uint16_t*>(tile + start);
  const int lane = threadIdx.x % warp_size, team = lane / team_lanes;
  const Row own[2] = {rows[lane / 4], rows[lane / 4 + warp_rows / 2]};
  int step_first = 0, team_first = 0;
  for (int step = 0; step < steps; ++step) {
    const int first_col = step * step_cols + lane % 4 * 2;
    std::uint32_t bits = 0;
    int first = step_first;
#pragma unroll
    for (int element = 0; element < lane_elements; ++element) {
      const unsigned stored = __ballot_sync(whole_warp, own[element / 2].columns >> (first_col + element % 2) & 1);
      bits |= (stored >> team * team_lanes & 0xFF) << element * team_lanes;
      first += __popc(stored & ((1U << lane) - 1));
      step_first += __popc(stored);
    }
    if (lane % team_lanes == 0) {
      header.bits[warp][team][step] = bits;
      header.advances[warp][team][step] = first - team_first;
      team_first = first;
    }
#pragma unroll
    for (int element = 0; element < lane_elements; ++element) {
      const Row& row = own[element / 2];
      const std::uint64_t bit = std::uint64_t{1} << (first_col + element % 2);
      if ((row.columns & bit) != 0) values[first++] = row.values[__popcll(row.columns & (bit - 1))];
    }
  }
  if (lane == 0) header.starts[warp] = start;
}

__global__ void __launch_bounds__(warps* warp_size)
    fill_tiles(Csr matrix, const std::int64_t* offsets, std::byte* data) {
  __shared__ Row rows[strip_rows];
  if (threadIdx.x < strip_rows) {
    const Run run = find_run(matrix);
    std::uint64_t columns = 0;
#pragma unroll 8
    for (int i = 0; i < run.length; ++i) columns |= std::uint64_t{1} << matrix.columns[run.begin + i] % slice_cols;
    rows[threadIdx.x] = {matrix.values_as<std::uint16_t>() + run.begin, columns};
  }
  __syncthreads();
  const int warp = threadIdx.x / warp_size;
  int earlier = 0;
  for (int row = threadIdx.x % warp_size; row < warp * warp_rows; row += warp_size)
    earlier += __popcll(rows[row].columns);
  const int start = sizeof(Header) + sum_across_lanes(earlier, 1, warp_size) * value_bytes;
  write_rows(rows + warp * warp_rows, warp, start, data + offsets[blockIdx.x]);
}

std::int64_t count_tiles(const Csr& matrix) { return count_strips(matrix) * count_slices(matrix); }

OwnedTiles measure(const Context& context, const Csr& matrix) {
  OwnedTiles tiles;
  tiles.offsets = Buffer(context, count_tiles(matrix) + 1, sizeof(std::int64_t));
  auto* offsets = tiles.offsets.data<std::int64_t>();
  launch(context, measure_tiles, count_tiles(matrix), strip_rows, matrix, offsets);
  counts_to_offsets(context, offsets, count_tiles(matrix));
  tiles.view.offsets = offsets;
  return tiles;
}

void fill(const Context& context, const Csr& matrix, OwnedTiles& tiles, std::int64_t bytes) {
  tiles.data = Buffer(context, bytes, 1);
  tiles.view.data = tiles.data.data<std::byte>();
  launch(context, fill_tiles, count_tiles(matrix), warps * warp_size, matrix, tiles.view.offsets,
         tiles.data.data<std::byte>());
}

}  // namespace

OwnedTiles pack_to_keep(const Context& context, const Csr& matrix) {
  OwnedTiles tiles = measure(context, matrix);
  const std::vector<std::int64_t> offsets = read_back(context, tiles.view.offsets, count_tiles(matrix) + 1);
  std::int64_t largest = 0;
  for (std::size_t i = 1; i < offsets.size(); ++i) largest = std::max(largest, offsets[i] - offsets[i - 1]);
  fill(context, matrix, tiles, offsets.back());
  tiles.view.largest_bytes = static_cast<int>(largest);
  tiles.view.are_complete = true;
  for (Buffer* kept : {&tiles.data, &tiles.offsets}) kept->forget_stream();
  return tiles;
}

OwnedTiles pack_for_one_product(const Context& context, const Csr& matrix) {
  OwnedTiles tiles = measure(context, matrix);
  fill(context, matrix, tiles, most_bytes(matrix));
  return tiles;
}

}  // namespace spmul::general::device::bitmap
