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

/// One row of a tile.
struct Row {
  const std::uint16_t* values;
  std::uint64_t columns;  ///< A bit for each.

  [[nodiscard]] __device__ int count(Unit unit) const {
    return __popcll(unit == Unit::pair ? (columns | columns >> 1) & 0x5555555555555555 : columns);
  }
  [[nodiscard]] __device__ bool has(int col) const { return (columns >> col & 1) != 0; }
  [[nodiscard]] __device__ std::uint16_t at(int col) const {
    return has(col) ? values[__popcll(columns & ((std::uint64_t{1} << col) - 1))] : 0;
  }
};

__device__ Row read_row(const Csr& matrix) {
  const Run run = find_run(matrix);
  std::uint64_t columns = 0;
#pragma unroll 8
  for (int i = 0; i < run.length; ++i) columns |= std::uint64_t{1} << matrix.columns[run.begin + i] % slice_cols;
  return {matrix.values_as<std::uint16_t>() + run.begin, columns};
}

__global__ void __launch_bounds__(strip_rows) measure_tiles(Csr matrix, Unit unit, std::int64_t* sizes) {
  __shared__ int stored;
  if (threadIdx.x == 0) stored = 0;
  __syncthreads();
  atomicAdd(&stored, unit == Unit::pair ? read_row(matrix).count(unit) : find_run(matrix).length);
  __syncthreads();
  if (threadIdx.x == 0) sizes[blockIdx.x] = tile_bytes(unit, stored);
}

/// In these two, a warp writes its part of the header, and its values from `start` bytes into the tile.
__device__ void write_elements(const Row* rows, int warp, int start, std::byte* tile) {
  auto& header = *reinterpret_cast<ElementHeader*>(tile);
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
      const unsigned stored = __ballot_sync(whole_warp, own[element / 2].has(first_col + element % 2));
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
      if (const int col = first_col + element % 2; row.has(col)) values[first++] = row.at(col);
    }
  }
  if (lane == 0) header.starts[warp] = start;
}

__device__ void write_pairs(const Row* rows, int warp, int start, std::byte* tile) {
  const int lane = threadIdx.x % warp_size;
  const auto row_of = [&](int i) -> const Row& { return rows[lane / 4 + i % 2 * (warp_rows / 2)]; };
  const auto col_of = [&](int i) { return i / 2 * step_cols + lane % 4 * 2; };
  std::uint16_t bits = 0;
  for (int i = 0; i < 2 * steps; ++i) {
    const bool is_stored = row_of(i).has(col_of(i)) || row_of(i).has(col_of(i) + 1);
    bits |= int{is_stored} << i;
    start += __popc(__ballot_sync(whole_warp, is_stored) & ((1U << lane) - 1)) * unit_bytes(Unit::pair);
  }
  (*reinterpret_cast<PairHeader*>(tile))[warp][lane] = {bits, static_cast<std::uint16_t>(start)};
  auto* pairs = reinterpret_cast<ushort2*>(tile + start);
  for (; bits != 0; bits &= bits - 1) {
    const int i = __ffs(bits) - 1;
    *pairs++ = {row_of(i).at(col_of(i)), row_of(i).at(col_of(i) + 1)};
  }
}

__global__ void __launch_bounds__(warps* warp_size)
    fill_tiles(Csr matrix, Unit unit, const std::int64_t* offsets, std::byte* data) {
  __shared__ Row rows[strip_rows];
  if (threadIdx.x < strip_rows) rows[threadIdx.x] = read_row(matrix);
  __syncthreads();
  const int warp = threadIdx.x / warp_size;
  int earlier = 0;
  for (int row = threadIdx.x % warp_size; row < warp * warp_rows; row += warp_size) earlier += rows[row].count(unit);
  const int start = tile_bytes(unit, 0) + sum_across_lanes(earlier, 1, warp_size) * unit_bytes(unit);
  std::byte* tile = data + offsets[blockIdx.x];
  unit == Unit::pair ? write_pairs(rows + warp * warp_rows, warp, start, tile)
                     : write_elements(rows + warp * warp_rows, warp, start, tile);
}

OwnedTiles measure(const Context& context, const Csr& matrix, Unit unit) {
  OwnedTiles tiles;
  tiles.offsets = Buffer(context, count_tiles(matrix) + 1, sizeof(std::int64_t));
  auto* offsets = tiles.offsets.data<std::int64_t>();
  launch(context, measure_tiles, count_tiles(matrix), strip_rows, matrix, unit, offsets);
  counts_to_offsets(context, offsets, count_tiles(matrix));
  tiles.view = {.unit = unit, .offsets = offsets};
  return tiles;
}

void fill(const Context& context, const Csr& matrix, OwnedTiles& tiles, std::int64_t bytes) {
  tiles.data = Buffer(context, bytes, 1);
  tiles.view.data = tiles.data.data<std::byte>();
  launch(context, fill_tiles, count_tiles(matrix), warps * warp_size, matrix, tiles.view.unit, tiles.view.offsets,
         tiles.data.data<std::byte>());
}

}  // namespace

OwnedTiles pack_to_keep(const Context& context, const Csr& matrix, Unit unit) {
  OwnedTiles tiles = measure(context, matrix, unit);
  const std::vector<std::int64_t> offsets = read_back(context, tiles.view.offsets, count_tiles(matrix) + 1);
  std::int64_t largest = 0;
  for (std::size_t i = 1; i < offsets.size(); ++i) largest = std::max(largest, offsets[i] - offsets[i - 1]);
  fill(context, matrix, tiles, offsets.back());
  tiles.view.largest_bytes = static_cast<int>(largest);
  tiles.view.are_complete = true;
  for (Buffer* kept : {&tiles.data, &tiles.offsets}) kept->forget_stream();
  return tiles;
}

OwnedTiles pack_for_one_product(const Context& context, const Csr& matrix, Unit unit) {
  OwnedTiles tiles = measure(context, matrix, unit);
  fill(context, matrix, tiles, most_bytes(matrix, unit));
  return tiles;
}

}  // namespace spmul::general::device::bitmap
