// The values of a sparse x sparse product whose pattern is known.
//
// The products of one entry of a all fall in different columns, so the entries take turns to add theirs. That needs no
// atomics, and every sum runs in the order of a's columns.
#include "cuda/general/spgemm/team.cuh"

namespace spmul::general::device {
namespace {

/// `columns` and `sums` may be in either kind of memory.
template <class Ring, int Kind, class Sum>
__device__ void accumulate(ProductWalk<Kind>& walk, const Factors& factors, std::int64_t row, int length,
                           const std::int32_t* columns, Sum* sums) {
  using Walk = ProductWalk<Kind>;
  const Ring ring(factors.algebra);
  const bool has_repeats = factors.products(row) != length, is_in_order = factors.a.length(row) == 1;
  // The walk meets once before its first batch, which orders this before the additions.
  for (int i = Team<Kind>::rank(); has_repeats && i < length; i += Team<Kind>::size) sums[i] = ring.identity();

  const auto add_batch = [&](const typename Walk::Batch& batch) {
    Sum terms[Walk::depth];
    int slots[Walk::depth];
    const std::int32_t first_column = columns[0];
    const bool has_no_gaps = columns[length - 1] - first_column == length - 1;
#pragma unroll
    for (int k = 0; k < Walk::depth; ++k) {
      const auto& p = batch.mine[k];
      terms[k] = ring.multiply(factors.a.values_as<Sum>()[p.in_a], factors.b.values_as<Sum>()[p.in_b]);
      slots[k] = is_in_order ? p.number : has_no_gaps ? p.column - first_column : 0;
    }
    // The searches go in step, so that their loads overlap.
    for (int span = is_in_order || has_no_gaps ? 0 : length; span > 1; span -= span / 2) {
#pragma unroll
      for (int k = 0; k < Walk::depth; ++k) {
        if (columns[slots[k] + span / 2] <= batch.mine[k].column) slots[k] += span / 2;
      }
    }
    if (!has_repeats) {
#pragma unroll
      for (int k = 0; k < Walk::depth; ++k) {
        if (batch.mine[k].exists) sums[slots[k]] = ring.add(ring.identity(), terms[k]);
      }
      return;
    }
    int turn = walk.source_of(batch.begin);
#pragma unroll
    for (int k = 0; k < Walk::depth; ++k) {
      const int my_turn = batch.mine[k].exists ? batch.mine[k].staged : -1;
      const int begin = batch.begin + k * Team<Kind>::size, end = min(batch.end, begin + Team<Kind>::size);
      if (begin >= end) break;
      for (;; ++turn) {
        const bool is_last = walk.start_of(turn + 1) >= end;
        if (turn == my_turn) sums[slots[k]] = ring.add(sums[slots[k]], terms[k]);
        Team<Kind>::sync();
        if (is_last) break;
      }
    }
  };
  walk.run(factors, row, add_batch, Never{});
}

template <int Kind, class Sum>
struct StagedRow {
  /// Only the largest team can meet a longer row than it has room for.
  static constexpr int capacity = Kind == largest_team ? (40 << 10) / (4 + sizeof(Sum)) : team_capacity(Kind);

  ProductWalk<Kind> walk;
  Sum sums[capacity];
  std::int32_t columns[capacity];
};

template <int Kind, class Ring>
__global__ void __launch_bounds__(Team<Kind>::block_threads)
    values_kernel(const __grid_constant__ Factors factors, RowList list, Unfinished result) {
  using Threads = Team<Kind>;
  using Sum = typename Ring::Sum;
  __shared__ StagedRow<Kind, Sum> staged_rows[Threads::per_block];
  const std::int32_t row = Threads::row_in(list);
  if (row == RowList::withdrawn) return;
  auto& staged = staged_rows[Threads::index_in_block()];
  const std::int64_t begin = result.offsets[row];
  const auto length = static_cast<int>(result.offsets[row + 1] - begin);
  const std::int32_t* columns = result.columns + begin;
  Sum* values = static_cast<Sum*>(result.values) + begin;

  if (Kind == largest_team && length > staged.capacity) {
    return accumulate<Ring>(staged.walk, factors, row, length, columns, values);
  }
  for (int i = Threads::rank(); i < length; i += Threads::size) staged.columns[i] = columns[i];
  accumulate<Ring>(staged.walk, factors, row, length, staged.columns, staged.sums);
  for (int i = Threads::rank(); i < length; i += Threads::size) values[i] = staged.sums[i];
}

template <class Ring>
void sum_values_as(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result) {
  for_each_team_kind([&]<int Kind>() {
    launch(context, values_kernel<Kind, Ring>, Team<Kind>::blocks_for(lists[Kind]), Team<Kind>::block_threads, factors,
           lists[Kind], result);
  });
}

}  // namespace

void sum_values(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result) {
  visit_sum_ring(factors.algebra, factors.a.type,
                 [&]<class Ring>() { sum_values_as<Ring>(context, factors, lists, result); });
}

}  // namespace spmul::general::device
