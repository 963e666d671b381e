// Pruning, by strips and by tiles.
#include "cuda/structured/weights/row_vector.cuh"

namespace spmul::cuda {
namespace {

template <class T, int Size>
__global__ void prune_strips(const RowGrid grid, const View weight, const View pruned) {
  grid.for_each([&](unsigned batch, unsigned row, unsigned index) {
    auto vector = RowVector<T, Size>::load(weight, batch, row, index);
#pragma unroll
    for (auto& group : vector.values) {
      const std::uint32_t mask = strip_mask(group);
#pragma unroll
      for (int i = 0; i < Size; ++i) group[i] = (mask >> i & 1) != 0 ? group[i] : T{};
    }
    vector.store(pruned, batch, row, index);
  });
}

/// The search over masks is long, so one kernel serves every type of a width.
template <class Bits, int Size>
__global__ void prune_tiles(const RowGrid grid, const View weight, const View pruned) {
  grid.for_each([&](std::int64_t batch, std::int64_t tile_row, std::int64_t tile_col) {
    const auto for_each_element = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < Size * Size; ++i) {
        const std::int64_t row = tile_row * Size + i / Size, col = tile_col * Size + i % Size;
        if (row < weight.rows && col < weight.cols) visit(i, row, col);
      }
    };
    Bits bits[Size * Size]{};
    for_each_element([&](int i, std::int64_t row, std::int64_t col) { bits[i] = weight.at<Bits>(batch, row, col); });
    float values[Size][Size];
    visit_weight_type(weight.type, [&]<class T>() {
      if constexpr (sizeof(T) == sizeof(Bits)) {
#pragma unroll
        for (int i = 0; i < Size * Size; ++i) values[i / Size][i % Size] = widen<float>(bit_cast<T>(bits[i]));
      }
    });
    const std::uint32_t mask = tile_mask(values);
    for_each_element([&](int i, std::int64_t row, std::int64_t col) {
      pruned.at<Bits>(batch, row, col) = (mask >> i & 1) != 0 ? bits[i] : 0;
    });
  });
}

}  // namespace

void launch_prune(Queue queue, const View& weight, const View& pruned, Pattern pattern, PruneMethod method) {
  visit_group(weight.type, pattern, [&]<class T, int Size>() {
    if (method == PruneMethod::strip) {
      RowVector<T, Size>::grid_of(weight).launch(queue, prune_strips<T, Size>, weight, pruned);
    } else {
      const RowGrid tiles{weight.batches, ceil_div(weight.rows, Size), ceil_div(weight.cols, Size)};
      tiles.launch(queue, prune_tiles<BitsOf<T>, Size>, weight, pruned);
    }
  });
}

}  // namespace spmul::cuda
