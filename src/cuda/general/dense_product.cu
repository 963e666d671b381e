// Products with a dense matrix: the analysis, the choice of kernel, and the steps before and after it.
#include <bit>

#include "cuda/general/operations.hpp"
#include "cuda/general/slabs.hpp"
#include "cuda/general/tile.cuh"

namespace spmul::general::device {
namespace {

/// Adds up the parts of split rows. A warp takes `width` columns of one row, and its other lanes share the tiles.
template <class Ring>
__global__ void finish_split_rows(const __grid_constant__ TiledProduct product, const std::int32_t* finishers,
                                  int split_rows, int spacing, int width) {
  using Sum = typename Ring::Sum;
  const Ring ring(product.algebra);
  const std::int64_t warp = thread_in_grid() / warp_size;
  if (warp >= split_rows) return;
  const int lane = threadIdx.x % warp_size, col = blockIdx.y * width + lane % width;
  const std::int64_t last = finishers[warp], row = product.cuts[last].row;
  const bool exists = col < product.scaling.out.cols;
  Sum sum = ring.identity();
  if (exists) {
#pragma unroll 8
    for (std::int64_t tile = steps_before(product.a, row) / spacing + lane / width; tile < last;
         tile += warp_size / width) {
      sum = ring.add(sum, product.part<Sum>(tile, TiledProduct::tail, col));
    }
  }
  sum = sum_across_lanes(sum, width, warp_size, ring);
  if (!exists || lane >= width) return;
  sum = ring.add(sum, product.part<Sum>(last, TiledProduct::head, col));
  product.scaling.store<typename Ring::Element>(row, col, sum);
}

void finish(const Context& context, const TiledProduct& product, const Tiling& tiling) {
  constexpr int threads = 128;
  const auto cols = static_cast<unsigned>(product.scaling.out.cols);
  const int width = std::min<int>(warp_size, std::bit_ceil(cols));
  const dim3 blocks(ceil_div(tiling.split_rows, threads / warp_size), ceil_div(cols, width));
  visit_ring(product.algebra, product.a.type, [&]<class Ring>() {
    launch(context, finish_split_rows<Ring>, blocks, threads, product, tiling.finishers.data<std::int32_t>(),
           tiling.split_rows, tiling.spacing, width);
  });
}

enum class Method { by_columns, by_rows, by_repacked_rows };

Method choose_method(const Csr& a, const View& b) {
  const int size = size_of(a.type);
  if (b.cols == 1) return Method::by_columns;
  if (is_in_packs(b)) return Method::by_rows;
  // Gathering an element costs a 32-byte sector, and copying one costs a read and a write.
  return a.entries * 32 <= b.rows * 2 * size ? Method::by_columns : Method::by_repacked_rows;
}

}  // namespace

std::unique_ptr<Analysis> analyse(const Context& context, const Csr& matrix) {
  auto tiling = std::make_unique<Tiling>();
  const int spacing = tiling->spacing = cut_spacing(matrix, cuda::card(context.queue.device.index).multiprocessors);
  const std::int64_t tiles = tiling->tiles = count_tiles(matrix, spacing);
  tiling->cuts = Buffer(context, tiles + 1, sizeof(Cut));
  tiling->finishers = Buffer(context, tiles, sizeof(std::int32_t));
  tiling->low_offsets = Buffer(context, matrix.rows + 1, sizeof(std::uint16_t));
  auto* low_offsets = tiling->low_offsets.data<std::uint16_t>();
  auto* cuts = tiling->cuts.data<Cut>();
  auto* finishers = tiling->finishers.data<std::int32_t>();

  for_each_index(context, matrix.rows + 1, [=] __device__(std::int64_t row) {
    low_offsets[row] = static_cast<std::uint16_t>(matrix.offsets[row]);
  });
  const Scratch<int> split_rows(context, 1);
  fill_bytes(context, split_rows.data(), 0, sizeof(int));
  for_each_index(context, tiles + 1, [=, count = split_rows.data()] __device__(std::int64_t tile) {
    const Cut cut = cuts[tile] = find_cut(matrix, spacing, tile);
    if (finishes_split_row(matrix, spacing, tile, cut)) {
      finishers[atomicAdd(count, 1)] = static_cast<std::int32_t>(tile);
    }
  });
  tiling->split_rows = read_back(context, split_rows.data());
  for (Buffer* kept : {&tiling->cuts, &tiling->low_offsets, &tiling->finishers}) kept->forget_stream();
  return tiling;
}

void multiply_dense(const Context& context, const Csr& a, const Analysis& analysis, const View& b,
                    const Scaling& scaling, const Algebra& algebra) {
  const auto& tiling = static_cast<const Tiling&>(analysis);
  const Method method = choose_method(a, b);
  const int pack = pack_elements(size_of(a.type));
  const std::int64_t parts_per_column = tiling.split_rows > 0 ? tiling.tiles * TiledProduct::parts_per_tile : 0;
  const std::int64_t part_bytes = parts_per_column * size_of(sum_type(a.type));
  const std::int64_t copy_bytes = method == Method::by_repacked_rows ? b.rows * size_of(a.type) : 0;
  const std::int64_t affordable = std::min(slab_bytes / (part_bytes + copy_bytes + 1), most_blocks_in_y);
  const std::int64_t slab = std::min<std::int64_t>(b.cols, std::bit_floor<std::uint64_t>(affordable | pack));

  Scratch<std::byte> parts, copy;
  if (part_bytes > 0) parts = {context, slab * part_bytes};
  if (copy_bytes > 0) copy = {context, round_up(slab, pack) * copy_bytes};
  for (std::int64_t first = 0; first < b.cols; first += slab) {
    const std::int64_t count = std::min(slab, b.cols - first);
    TiledProduct product{a,
                         columns_of(b, first, count),
                         columns_of(scaling, first, count),
                         tiling.cuts.data<Cut>(),
                         tiling.low_offsets.data<std::uint16_t>(),
                         tiling.tiles,
                         parts.data(),
                         algebra};
    if (method == Method::by_repacked_rows) product.b = repack(context, product.b, copy.data());
    if (method == Method::by_columns)
      multiply_columns(context, product);
    else
      multiply_packed_rows(context, product);
    finish(context, product, tiling);
  }
}

}  // namespace spmul::general::device
