// Sparse x sparse: the division of rows among teams, and the order of the steps. spgemm.hpp describes the method.
#include <iomanip>

#include "core/error.hpp"
#include "cuda/general/launch.cuh"
#include "cuda/general/operations.hpp"
#include "cuda/general/primitives.hpp"
#include "cuda/general/spgemm/spgemm.hpp"

namespace spmul::general::device {
namespace {

constexpr int heavy = team_kinds, list_count = team_kinds + 1, unlisted = -1;

struct Census {
  int rows[list_count];
  unsigned long long fewest_entries;  ///< That the result can have.
};

/// A team's time for a row, in products. Each entry of a costs it a turn.
__device__ std::int64_t cost_of(std::int64_t products, std::int64_t entries) { return products + 16 * entries; }

/// Only a row with an entry is listed.
SPMUL_HOST_DEVICE std::int64_t list_capacity(const Csr& a) { return a.rows < a.entries ? a.rows : a.entries; }

/// A row of the result is no shorter than the mean of the rows of b that it adds.
__device__ bool is_surely_long(std::int64_t products, std::int64_t entries) {
  return products > entries * team_capacity(largest_team);
}

__device__ int choose_list(const Factors& factors, std::int64_t products, std::int64_t entries, int multiprocessors) {
  if (products == 0) return unlisted;
#pragma unroll
  for (int kind = 0; kind < largest_team; ++kind) {
    if (products <= team_capacity(kind) && entries <= team_capacity(kind)) return kind;
  }
  // Below the first limit a team is done before slices could be launched. The second keeps its numbers in 32 bits.
  constexpr std::int64_t always_light = 1 << 17, always_heavy = 1 << 30;
  const std::int64_t cost = cost_of(products, entries);
  const std::int64_t share = cost_of(factors.first_product(factors.a.rows), factors.a.entries) / (2 * multiprocessors);
  const bool must_overflow = entries > 1 && !fits_bitmap(factors.b) && is_surely_long(products, entries);
  return must_overflow || cost > always_heavy || (cost > always_light && cost > share) ? heavy : largest_team;
}

constexpr int census_threads = 256;

/// Puts each row in its list. A row's number of products is its length if it has no more than one entry in a.
__global__ void __launch_bounds__(census_threads)
    take_census(Factors factors, int multiprocessors, Census* census, std::int32_t* lists, std::int64_t* lengths) {
  __shared__ int counts[list_count], firsts[list_count];
  if (threadIdx.x < list_count) counts[threadIdx.x] = 0;
  __syncthreads();

  const std::int64_t row = thread_in_grid();
  int list = unlisted, place = 0;
  if (row < factors.a.rows) {
    const std::int64_t products = lengths[row] = factors.products(row), entries = factors.a.length(row);
    list = choose_list(factors, products, entries, multiprocessors);
    if (list != unlisted) place = atomicAdd(&counts[list], 1);
    // Short rows are left out of the bound, which spares most products the atomic.
    if (is_surely_long(products, entries)) atomicAdd(&census->fewest_entries, products / entries);
  }
  __syncthreads();
  if (threadIdx.x < list_count) firsts[threadIdx.x] = atomicAdd(&census->rows[threadIdx.x], counts[threadIdx.x]);
  __syncthreads();
  if (list != unlisted) lists[list * list_capacity(factors.a) + firsts[list] + place] = static_cast<std::int32_t>(row);
}

void count_products(const Context& context, const Csr& a, const Csr& b, std::int64_t* products_before) {
  for_each_index(context, a.entries, [=] __device__(std::int64_t i) { products_before[i] = b.length(a.columns[i]); });
  counts_to_offsets(context, products_before, a.entries);
}

/// Counting a result that is far too large could take minutes.
void require_may_fit(const Context& context, std::uint64_t fewest_entries, Type type) {
  const double bytes = static_cast<double>(fewest_entries) * (4 + size_of(type));
  if (bytes <= static_cast<double>(cuda::card(context.queue.device.index).memory_bytes)) return;
  fail(Status::memory, "out of memory: a sparse matrix of at least ", fewest_entries, " entries in ", type, " needs ",
       std::fixed, std::setprecision(2), bytes / 1e9, " GB, which is more than there is on ", context.queue.device);
}

Buffer narrowed(const Context& context, Buffer sums, std::int64_t entries, Type type) {
  if (sum_type(type) == type) return sums;
  Buffer values(context, entries, size_of(type));
  combine(context, Combination::cast(row_major_view(sums.data(), sum_type(type), 1, entries),
                                     row_major_view(values.data(), type, 1, entries)));
  return values;
}

/// Which rows go to which teams.
struct Plan final : Analysis {
  Buffer products_before, rows;
  TeamRows teams{};
  RowList heavy{};

  [[nodiscard]] std::size_t bytes() const override { return products_before.bytes() + rows.bytes(); }
};

}  // namespace

SparseResult multiply_sparse(const Context& context, const SparseProduct& product) {
  const Csr &a = product.a, &b = product.b;
  auto plan = std::make_unique<Plan>();
  plan->products_before = Buffer(context, a.entries + 1, sizeof(std::int64_t));
  count_products(context, a, b, plan->products_before.data<std::int64_t>());
  const Factors factors{a, b, plan->products_before.data<std::int64_t>(), product.algebra};

  OwnedCsr result(context, a.type, a.rows, b.cols);
  Unfinished unfinished{result.offsets.data<std::int64_t>()};
  plan->rows = Buffer(context, list_count * list_capacity(a), sizeof(std::int32_t));
  auto* rows = plan->rows.data<std::int32_t>();
  const Scratch<Census> device_census(context, 1);
  fill_bytes(context, device_census.data(), 0, sizeof(Census));
  launch(context, take_census, ceil_div(a.rows, census_threads), census_threads, factors,
         cuda::card(context.queue.device.index).multiprocessors, device_census.data(), rows, unfinished.offsets);
  Census census = read_back(context, device_census.data());
  require_may_fit(context, census.fewest_entries, a.type);
  const auto list = [&](int index) { return RowList{rows + index * list_capacity(a), census.rows[index]}; };
  for (int kind = 0; kind < team_kinds; ++kind) plan->teams[kind] = list(kind);

  count_columns(context, factors, plan->teams, unfinished, {list(heavy).rows, device_census.data()->rows + heavy});
  if (plan->teams[largest_team].count > 0 && !fits_bitmap(b)) census = read_back(context, device_census.data());
  plan->heavy = list(heavy);
  const HeavyRows heavy_rows(context, factors, plan->heavy, product.scratch_bytes);
  heavy_rows.write_lengths(context, unfinished);
  counts_to_offsets(context, unfinished.offsets, a.rows);

  result.allocate_entries(context, read_back(context, unfinished.offsets + a.rows));
  unfinished.columns = result.columns.data<std::int32_t>();
  unfinished.values = result.values.data();
  list_columns(context, factors, plan->teams, unfinished);
  sum_values(context, factors, plan->teams, unfinished);
  heavy_rows.write_entries(context, unfinished);
  result.values = narrowed(context, std::move(result.values), result.entries, product.type);
  result.type = product.type;
  for (Buffer* kept : {&plan->products_before, &plan->rows}) kept->forget_stream();
  return {std::move(result), std::move(plan)};
}

Buffer multiply_again(const Context& context, const SparseProduct& product, const Csr& pattern, const Analysis& plan) {
  const auto& known = static_cast<const Plan&>(plan);
  const Factors factors{product.a, product.b, known.products_before.data<std::int64_t>(), product.algebra};
  Buffer sums(context, pattern.entries, size_of(product.a.type));
  auto* offsets = const_cast<std::int64_t*>(pattern.offsets);
  sum_values(context, factors, known.teams, {offsets, const_cast<std::int32_t*>(pattern.columns), sums.data()});
  HeavyRows(context, factors, known.heavy, product.scratch_bytes)
      .write_entries(context, {offsets, nullptr, sums.data()});
  return narrowed(context, std::move(sums), pattern.entries, product.type);
}

}  // namespace spmul::general::device
