// The heavy rows of a sparse x sparse product: write out every product, sort them, and add those that share a place.
// Each step is balanced by products, whichever rows they belong to.
#include "cuda/general/assemble.hpp"
#include "cuda/general/launch.cuh"
#include "cuda/general/operations.hpp"
#include "cuda/general/primitives.hpp"
#include "cuda/general/search.hpp"
#include "cuda/general/spgemm/spgemm.hpp"

namespace spmul::general::device {
namespace {

/// Some heavy rows, and a range of their products. Products are numbered through all the heavy rows.
struct Range {
  const std::int32_t* rows;
  const std::int64_t* starts;  ///< Each row's first product.
  std::int64_t row_count, begin, end;
};

template <class Ring, class Sum>
void expand(const Context& context, const Factors& factors, Range range, const LooseEntries& entries, Sum* terms) {
  std::uint64_t* keys = entries.keys.data();
  for_each_index(context, entries.count, [=, format = entries.format] __device__(std::int64_t i) {
    const Csr &a = factors.a, &b = factors.b;
    const std::int64_t index = range_holding(range.starts, 0, range.row_count, range.begin + i),
                       row = range.rows[index];
    const std::int64_t product = factors.first_product(row) + range.begin + i - range.starts[index];
    const std::int64_t in_a = range_holding(factors.products_before, a.offsets[row], a.offsets[row + 1], product);
    const std::int64_t in_b = b.offsets[a.columns[in_a]] + product - factors.products_before[in_a];
    keys[i] = format.key(index, b.columns[in_b]);
    terms[i] = Ring(factors.algebra)
                   .multiply(static_cast<const Sum*>(a.values)[in_a], static_cast<const Sum*>(b.values)[in_b]);
  });
}

OwnedCsr multiply_range(const Context& context, const Factors& factors, Range range) {
  const Type type = factors.a.type;
  LooseEntries entries(context, range.row_count, factors.b.cols, range.end - range.begin);
  const Buffer terms(context, entries.count, size_of(type));
  visit_sum_ring(factors.algebra, type, [&]<class Ring>() {
    expand<Ring>(context, factors, range, entries, terms.data<typename Ring::Sum>());
  });
  return assemble(context, std::move(entries), type, terms.data(), factors.algebra);
}

/// A range with more products than `most` is a single row, and is added up in parts. The parts grow with the row, or
/// merging them would take quadratic time.
OwnedCsr multiply_in_parts(const Context& context, const Factors& factors, const Range& range, std::int64_t most) {
  Range part = range;
  part.end = std::min(range.end, range.begin + most);
  OwnedCsr sum = multiply_range(context, factors, part);
  while (part.end < range.end) {
    part.begin = part.end;
    part.end = std::min(range.end, part.begin + std::max(most, sum.entries));
    sum = add(context, sum.view(), multiply_range(context, factors, part).view(), factors.algebra);
  }
  return sum;
}

std::int64_t products_per_slice(Type type, std::size_t scratch_bytes) {
  // At its peak, assemble holds a key, a position, a rank and a run's start for each term, and a column and a sum.
  const std::size_t bytes_per_product = 8 + 4 + 8 + 8 + 4 + 2 * size_of(type);
  constexpr std::size_t fewest = 4096, most = LooseEntries::most / 2;
  return static_cast<std::int64_t>(std::clamp(scratch_bytes / bytes_per_product, fewest, most));
}

void find_starts(const Context& context, const Factors& factors, RowList list, std::int64_t* starts) {
  for_each_index(context, list.count, [=] __device__(std::int64_t i) { starts[i] = factors.products(list.rows[i]); });
  counts_to_offsets(context, starts, list.count);
}

}  // namespace

HeavyRows::HeavyRows(const Context& context, const Factors& factors, RowList list, std::size_t scratch_bytes) {
  if (list.count == 0) return;
  // Atomics made the list, and the rounding depends on how the rows fall into slices.
  std::vector<std::int32_t> rows = read_back(context, list.rows, list.count);
  if (!std::is_sorted(rows.begin(), rows.end())) {  // A repeat finds it sorted, and must not write to the plan.
    std::sort(rows.begin(), rows.end());
    copy_bytes(context, list.rows, rows.data(), rows.size() * sizeof(std::int32_t));
  }
  const Scratch<std::int64_t> device_starts(context, list.count + 1);
  find_starts(context, factors, list, device_starts.data());
  const std::vector<std::int64_t> starts = read_back(context, device_starts.data(), rows.size() + 1);

  const std::int64_t most = products_per_slice(factors.a.type, scratch_bytes);
  for (int first = 0, end = 0; first < list.count; first = end) {
    end = first + 1;
    while (end < list.count && starts[end + 1] - starts[first] <= most) ++end;
    const Range range{list.rows + first, device_starts.data() + first, end - first, starts[first], starts[end]};
    slices_.push_back({range.rows, multiply_in_parts(context, factors, range, most)});
  }
}

void HeavyRows::write_lengths(const Context& context, Unfinished result) const {
  for (const Slice& slice : slices_) {
    const Csr matrix = slice.matrix.view();
    for_each_index(context, matrix.rows,
                   [=, rows = slice.rows] __device__(std::int64_t i) { result.offsets[rows[i]] = matrix.length(i); });
  }
}

void HeavyRows::write_entries(const Context& context, Unfinished result) const {
  for (const Slice& slice : slices_) {
    const Csr matrix = slice.matrix.view();
    for_each_index(context, matrix.entries, [=, rows = slice.rows] __device__(std::int64_t i) {
      const std::int64_t index = row_holding(matrix, i);
      const std::int64_t position = result.offsets[rows[index]] + i - matrix.offsets[index];
      if (result.columns != nullptr) result.columns[position] = matrix.columns[i];
      copy_element(matrix.type, result.values, position, matrix.values, i);
    });
  }
}

}  // namespace spmul::general::device
