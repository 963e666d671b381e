// Conversions that need no sort: to the caller's arrays, to and from dense, between types, and by a known permutation.
#include <cstdlib>

#include "cuda/general/launch.cuh"
#include "cuda/general/operations.hpp"
#include "cuda/general/primitives.hpp"
#include "cuda/general/search.hpp"

namespace spmul::general::device {
namespace {

struct Place {
  std::int64_t row, col;
};

/// Numbers the elements of a matrix so that neighbouring threads touch neighbouring memory.
struct MemoryOrder {
  bool by_rows;
  std::int64_t line;

  explicit MemoryOrder(const View& view)
      : by_rows(std::abs(view.col_stride) <= std::abs(view.row_stride)), line(by_rows ? view.cols : view.rows) {}

  __device__ Place operator[](std::int64_t i) const {
    return by_rows ? Place{i / line, i % line} : Place{i % line, i / line};
  }
};

template <class Wide>
void combine_as(const Context& context, const Combination& combination) {
  const MemoryOrder order(combination.out);
  for_each_index(context, combination.out.rows * combination.out.cols, [=] __device__(std::int64_t i) {
    const Place place = order[i];
    combination.apply<Wide>(place.row, place.col);
  });
}

/// A warp takes this many elements of a dense matrix, counted along its rows, whatever the shape.
constexpr int stretch = 512;

/// Without `columns`, it counts each stretch's nonzeros into `starts`. With them, it copies those from `starts` on.
__global__ void collect_nonzeros(View dense, std::int64_t* starts, std::int64_t* offsets, std::int32_t* columns,
                                 void* values) {
  const std::int64_t warp = thread_in_grid() / warp_size, elements = dense.rows * dense.cols;
  const int lane = threadIdx.x % warp_size;
  if (warp * stretch >= elements) return;
  std::int64_t next = columns != nullptr ? starts[warp] : 0;
  for (int step = 0; step < stretch; step += warp_size) {
    const std::int64_t i = warp * stretch + step + lane, row = i / dense.cols, col = i % dense.cols;
    const bool is_kept = i < elements && is_nonzero(dense.data, dense.type, dense.offset(0, row, col));
    const unsigned kept = __ballot_sync(whole_warp, is_kept);
    const std::int64_t position = next + __popc(kept & ((1U << lane) - 1));
    next += __popc(kept);
    if (columns == nullptr) continue;
    if (i < elements && col == 0) offsets[row] = position;
    if (i == elements - 1) offsets[dense.rows] = next;
    if (is_kept) {
      columns[position] = static_cast<std::int32_t>(col);
      copy_element(dense.type, values, position, dense.data, dense.offset(0, row, col));
    }
  }
  if (columns == nullptr && lane == 0) starts[warp] = next;
}

constexpr int permute_threads = 256, moves_per_thread = 4;

/// A move is two loads, one after the other, so each thread has several on their way.
template <class T>
__global__ void __launch_bounds__(permute_threads) permute_kernel(Permutation order, const T* from, T* to) {
  const std::int64_t first = std::int64_t{blockIdx.x} * permute_threads * moves_per_thread + threadIdx.x;
  T moved[moves_per_thread];
#pragma unroll
  for (int k = 0; k < moves_per_thread; ++k) {
    moved[k] = from[order.from(min(first + k * permute_threads, order.count - 1))];
  }
#pragma unroll
  for (int k = 0; k < moves_per_thread; ++k) {
    if (const std::int64_t i = first + k * permute_threads; i < order.count) to[order.to(i)] = moved[k];
  }
}

}  // namespace

void export_indices(const Context& context, const Csr& matrix, const ForeignArrays& arrays) {
  for_each_index(context, std::max(arrays.major_count(), matrix.entries), [=] __device__(std::int64_t i) {
    if (i < arrays.major_count())
      arrays.major.set(i, arrays.is_compressed ? matrix.offsets[i] : row_holding(matrix, i));
    if (i < matrix.entries) arrays.minor.set(i, matrix.columns[i]);
  });
}

OwnedCsr from_dense(const Context& context, const View& dense) {
  constexpr int threads = 256;
  const std::int64_t stretches = ceil_div(dense.rows * dense.cols, stretch);
  const dim3 blocks(ceil_div(stretches, threads / warp_size));
  const Scratch<std::int64_t> starts(context, stretches + 1);
  launch(context, collect_nonzeros, blocks, threads, dense, starts.data(), nullptr, nullptr, nullptr);
  counts_to_offsets(context, starts.data(), stretches);

  OwnedCsr result(context, dense.type, dense.rows, dense.cols);
  result.allocate_entries(context, read_back(context, starts.data() + stretches));
  if (dense.is_empty()) fill_bytes(context, result.offsets.data(), 0, result.offsets.bytes());
  launch(context, collect_nonzeros, blocks, threads, dense, starts.data(), result.offsets.data<std::int64_t>(),
         result.columns.data<std::int32_t>(), result.values.data());
  return result;
}

void to_dense(const Context& context, const Csr& matrix, const View& dense, Factor background) {
  const MemoryOrder order(dense);
  for_each_index(context, dense.rows * dense.cols, [=] __device__(std::int64_t i) {
    const Place place = order[i];
    background.store(dense.data, dense.type, dense.offset(0, place.row, place.col));
  });
  for_each_index(context, matrix.entries, [=] __device__(std::int64_t i) {
    copy_element(matrix.type, dense.data, dense.offset(0, row_holding(matrix, i), matrix.columns[i]), matrix.values, i);
  });
}

OwnedCsr select(const Context& context, const Csr& matrix, std::int64_t* flags) {
  counts_to_offsets(context, flags, matrix.entries);
  const std::int64_t* ranks = flags;
  OwnedCsr result(context, matrix.type, matrix.rows, matrix.cols);
  result.allocate_entries(context, read_back(context, ranks + matrix.entries));
  auto* offsets = result.offsets.data<std::int64_t>();
  auto* columns = result.columns.data<std::int32_t>();
  void* values = result.values.data();
  for_each_index(context, std::max(matrix.rows + 1, matrix.entries), [=] __device__(std::int64_t i) {
    if (i <= matrix.rows) offsets[i] = ranks[matrix.offsets[i]];
    if (i >= matrix.entries || ranks[i + 1] == ranks[i]) return;
    columns[ranks[i]] = matrix.columns[i];
    copy_element(matrix.type, values, ranks[i], matrix.values, i);
  });
  return result;
}

void permute(const Context& context, const Permutation& order, Type type, const void* from, void* to) {
  visit_element_type(type, [&]<class T>() {
    launch(context, permute_kernel<T>, ceil_div(order.count, permute_threads * moves_per_thread), permute_threads,
           order, static_cast<const T*>(from), static_cast<T*>(to));
  });
}

void combine(const Context& context, const Combination& combination) {
  if (combination.is_copy_of_rows() && combination.out.rows == 1) {
    const View& out = combination.out;
    return copy_bytes(context, out.data, combination.p.data, out.cols * size_of(out.type));
  }
  visit_wide_type(combination.type, [&]<class Wide>() { combine_as<Wide>(context, combination); });
}

}  // namespace spmul::general::device
