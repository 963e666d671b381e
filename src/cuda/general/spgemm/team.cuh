// The threads that share one row of a sparse x sparse product, and their walk over its products.
#pragma once

#include "cuda/general/launch.cuh"
#include "cuda/general/spgemm/spgemm.hpp"

namespace spmul::general::device {

/// Part of a warp, a warp, or a whole block.
template <int Kind>
struct Team {
  static constexpr int size = team_threads(Kind);
  static constexpr bool is_block = size > warp_size;
  static constexpr int block_threads = is_block ? size : 128;
  static constexpr int per_block = block_threads / size;

  static dim3 blocks_for(RowList list) { return ceil_div<std::int64_t>(list.count, per_block); }

  __device__ static int rank() { return threadIdx.x % size; }
  __device__ static int index_in_block() { return threadIdx.x / size; }
  __device__ static std::int64_t index() { return std::int64_t{blockIdx.x} * per_block + index_in_block(); }

  __device__ static std::int32_t row_in(RowList list) {
    return index() < list.count ? list.rows[index()] : RowList::withdrawn;
  }

  __device__ static void sync() {
    if constexpr (is_block)
      __syncthreads();
    else
      __syncwarp(lanes());
  }

  /// The sum of the lower ranks' values. All ranks' are added to `total`.
  __device__ static int sum_before(int value, int& total) {
    constexpr int width = is_block ? warp_size : size;
    int through = value;
#pragma unroll
    for (int step = 1; step < width; step *= 2) {
      const int lower = __shfl_up_sync(lanes(), through, step, width);
      if (rank() % width >= step) through += lower;
    }
    int before = through - value;
    if constexpr (is_block) {
      __shared__ int warp_totals[size / warp_size];
      if (rank() % warp_size == warp_size - 1) warp_totals[rank() / warp_size] = through;
      __syncthreads();
#pragma unroll
      for (int warp = 0; warp < size / warp_size; ++warp) {
        if (warp < rank() / warp_size) before += warp_totals[warp];
        total += warp_totals[warp];
      }
      __syncthreads();
    } else {
      total += __shfl_sync(lanes(), through, width - 1, width);
    }
    return before;
  }

 private:
  __device__ static unsigned lanes() {
    if constexpr (size >= warp_size)
      return whole_warp;
    else
      return ((1U << size) - 1) << (threadIdx.x % warp_size / size * size);
  }
};

/// Hands out a row's products evenly, however long or short the rows of b are. It lives in shared memory, where it
/// stages one entry of a for each thread at a time. Products are numbered from the start of the row.
template <int Kind>
class ProductWalk {
 public:
  using Threads = Team<Kind>;
  /// Products that each thread has on their way from memory at once.
  static constexpr int depth = Threads::is_block ? 4 : 2;

  /// One that does not exist repeats the last that does, so that no branch parts the loads.
  struct Product {
    bool exists;
    int number;
    int staged;  ///< Which of the staged entries it comes from.
    std::int32_t column;
    std::int64_t in_a, in_b;
  };

  struct Batch {
    int begin, end;
    Product mine[depth];
  };

  /// The whole team calls visit(batch) for each batch in order, and is_done() before it stages more entries.
  template <class Visit, class IsDone>
  __device__ void run(const Factors& factors, std::int64_t row, Visit visit, IsDone is_done) {
    const std::int64_t row_end = factors.a.offsets[row + 1], origin = factors.first_product(row);
    for (std::int64_t first = factors.a.offsets[row]; first < row_end && !is_done(); first += Threads::size) {
      const int count = row_end - first < Threads::size ? static_cast<int>(row_end - first) : Threads::size;
      if (const int i = Threads::rank(); i < count) {
        const std::int64_t start = factors.products_before[first + i] - origin;
        starts_[i] = static_cast<int>(start);
        shifts_[i] = factors.b.offsets[factors.a.columns[first + i]] - start;
      } else {
        starts_[i] = INT32_MAX;
      }
      if (Threads::rank() == 0) starts_[Threads::size] = INT32_MAX;
      const auto end = static_cast<int>(factors.products_before[first + count] - origin);
      Threads::sync();
      for (int begin = starts_[0]; begin < end; begin += depth * Threads::size) {
        Batch batch{begin, min(end, begin + depth * Threads::size)};
#pragma unroll
        for (int k = 0; k < depth; ++k) {
          Product& product = batch.mine[k];
          const int number = begin + k * Threads::size + Threads::rank();
          product.exists = number < end;
          product.number = min(number, end - 1);
          product.staged = source_of(product.number);
          product.in_a = first + product.staged;
          product.in_b = shifts_[product.staged] + product.number;
          product.column = __ldg(factors.b.columns + product.in_b);
        }
        visit(batch);
      }
      Threads::sync();
    }
  }

  /// Calls visit(product) for each of this thread's products.
  template <class Visit, class IsDone>
  __device__ void for_each(const Factors& factors, std::int64_t row, Visit visit, IsDone is_done) {
    const auto visit_batch = [&](const Batch& batch) {
#pragma unroll
      for (const Product& product : batch.mine) {
        if (product.exists) visit(product);
      }
    };
    run(factors, row, visit_batch, is_done);
  }

  /// The staged entry that makes a product.
  __device__ int source_of(int number) const {
    int found = 0;
#pragma unroll
    for (int step = Threads::size / 2; step > 0; step /= 2) {
      if (starts_[found + step] <= number) found += step;
    }
    return found;
  }

  /// The first product of a staged entry, or a huge number for one past the last.
  __device__ int start_of(int staged) const { return starts_[staged]; }

 private:
  int starts_[Threads::size + 1];
  std::int64_t shifts_[Threads::size];  ///< From a product's number to its position in b.
};

struct Never {
  __device__ bool operator()() const { return false; }
};

}  // namespace spmul::general::device
