// Sparse x sparse, at the entries of a pattern. A few lanes take each entry. They share the shorter of its two rows,
// and look each column up in the longer, so a hub costs its neighbours only a search.
#include "cuda/general/launch.cuh"
#include "cuda/general/operations.hpp"
#include "cuda/general/search.hpp"

namespace spmul::general::device {
namespace {

constexpr int block_threads = 256, team = 8;
/// An entry whose rows are both longer than this is left to the whole warp.
constexpr int longest = 16 * team;

template <class Sum>
struct Row {
  const std::int32_t* columns;
  const Sum* values;
  int length;

  __device__ static Row of(const Csr& matrix, int row) {
    const std::int64_t begin = matrix.offsets[row];
    return {matrix.columns + begin, matrix.values_as<Sum>() + begin, static_cast<int>(matrix.length(row))};
  }
};

template <class Sum>
struct Dot {
  Sum sum;
  int terms;
};

/// The dot product, on each of `threads` neighbouring lanes. The whole warp must call it.
template <class Ring, class Sum>
__device__ Dot<Sum> intersect(const Ring& ring, Row<Sum> a, Row<Sum> b, int threads) {
  const Row<Sum> shorter = a.length <= b.length ? a : b, longer = a.length <= b.length ? b : a;
  Dot<Sum> dot{ring.identity(), 0};
  for (int i = threadIdx.x & (threads - 1), j = 0; i < shorter.length; i += threads) {
    const std::int32_t column = shorter.columns[i];
    j = first_failing(j, longer.length, [&](int at) { return longer.columns[at] < column; });
    if (j == longer.length || longer.columns[j] != column) continue;
    dot.sum = ring.add(dot.sum, ring.multiply(shorter.values[i], longer.values[j]));
    ++dot.terms;
  }
  return {sum_across_lanes(dot.sum, 1, threads, ring), sum_across_lanes(dot.terms, 1, threads)};
}

template <class Ring>
__global__ void __launch_bounds__(block_threads)
    masked_kernel(const __grid_constant__ Sampling<Csr> sampling, Algebra algebra, std::int64_t* flags) {
  using Sum = typename Ring::Sum;
  const Ring ring(algebra);
  const Csr& pattern = sampling.pattern;
  const std::int64_t entry = thread_in_grid() / team;
  const bool exists = entry < pattern.entries, is_leader = threadIdx.x % team == 0;
  const int row = exists ? static_cast<int>(row_holding(pattern, entry)) : 0, col = exists ? pattern.columns[entry] : 0;
  const auto a = Row<Sum>::of(sampling.a, row), b = Row<Sum>::of(sampling.b, col);
  const bool is_long = exists && min(a.length, b.length) > longest;
  Dot<Sum> dot = intersect(ring, exists && !is_long ? a : Row<Sum>{}, b, team);
  for (unsigned waiting = __ballot_sync(whole_warp, is_long && is_leader); waiting != 0; waiting &= waiting - 1) {
    const int owner = __ffs(waiting) - 1;
    const Dot<Sum> total = intersect(ring, Row<Sum>::of(sampling.a, __shfl_sync(whole_warp, row, owner)),
                                     Row<Sum>::of(sampling.b, __shfl_sync(whole_warp, col, owner)), warp_size);
    if (static_cast<int>(threadIdx.x % warp_size) == owner) dot = total;
  }
  if (!exists || !is_leader) return;
  static_cast<Sum*>(sampling.values)[entry] = dot.sum;
  if (flags != nullptr) flags[entry] = dot.terms > 0;
}

}  // namespace

void sample_sparse(const Context& context, const Sampling<Csr>& sampling, const Algebra& algebra, std::int64_t* flags) {
  visit_sum_ring(algebra, sampling.a.type, [&]<class Ring>() {
    launch(context, masked_kernel<Ring>, ceil_div(sampling.pattern.entries, block_threads / team), block_threads,
           sampling, algebra, flags);
  });
}

}  // namespace spmul::general::device
