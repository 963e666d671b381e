// The operations that put entries in order: importing, transposing and adding.
#include "core/error.hpp"
#include "cuda/general/assemble.hpp"
#include "cuda/general/launch.cuh"
#include "cuda/general/operations.hpp"
#include "cuda/general/primitives.hpp"
#include "cuda/general/search.hpp"

namespace spmul::general::device {
namespace {

/// Sorts the keys, and returns where each one was.
Scratch<std::int32_t> sort_entries(const Context& context, LooseEntries& entries, int first_bit) {
  Scratch<std::int32_t> order(context, entries.count);
  for_each_index(context, entries.count,
                 [order = order.data()] __device__(std::int64_t i) { order[i] = static_cast<std::int32_t>(i); });
  sort_pairs(context, entries.keys, order, static_cast<int>(entries.count), first_bit, entries.format.bits);
  return order;
}

/// `ranks`, if present, says how many different keys come before each one.
void find_offsets(const Context& context, const LooseEntries& sorted, const std::int64_t* ranks,
                  std::int64_t* offsets) {
  const std::uint64_t* keys = sorted.keys.data();
  for_each_index(
      context, sorted.rows + 1, [=, count = sorted.count, format = sorted.format] __device__(std::int64_t row) {
        const auto first =
            first_failing<std::int64_t>(0, count, [&](std::int64_t i) { return keys[i] < format.key(row, 0); });
        offsets[row] = ranks != nullptr ? ranks[first] : first;
      });
}

/// Null values stand for the positions 0, 1, 2 and so on, in int32.
OwnedCsr gather_unique(const Context& context, const LooseEntries& sorted, const std::int32_t* order, Type type,
                       const void* values) {
  OwnedCsr result(context, type, sorted.rows, sorted.cols);
  result.allocate_entries(context, sorted.count);
  find_offsets(context, sorted, nullptr, result.offsets.data<std::int64_t>());
  const std::uint64_t* keys = sorted.keys.data();
  auto* columns = result.columns.data<std::int32_t>();
  void* gathered = result.values.data();
  for_each_index(context, sorted.count, [=, format = sorted.format] __device__(std::int64_t i) {
    columns[i] = format.col(keys[i]);
    if (values == nullptr)
      static_cast<std::int32_t*>(gathered)[i] = order[i];
    else
      copy_element(type, gathered, i, values, order[i]);
  });
  return result;
}

struct Findings {
  /// What a field holds until something is found.
  static constexpr unsigned long long nothing = ~0ULL;

  unsigned long long first_bad_major, first_bad_minor, disorder;
};

__device__ std::int64_t row_of_entry(const ForeignArrays& arrays, std::int64_t position) {
  if (!arrays.is_compressed) return static_cast<std::int64_t>(arrays.major[position]);
  const auto starts_by_then = [&](std::int64_t row) {
    return static_cast<std::int64_t>(arrays.major[row]) <= position;
  };
  return first_failing<std::int64_t>(1, arrays.rows, starts_by_then) - 1;
}

/// It stays within the arrays whatever they hold.
__device__ bool follows_in_order(const ForeignArrays& arrays, std::int64_t position) {
  const bool column_rises = arrays.minor[position] > arrays.minor[position - 1];
  if (arrays.is_compressed) {
    return column_rises || arrays.major[row_of_entry(arrays, position)] == static_cast<std::uint64_t>(position);
  }
  const std::uint64_t row = arrays.major[position], previous = arrays.major[position - 1];
  return row > previous || (row == previous && column_rises);
}

Findings inspect(const Context& context, const ForeignArrays& arrays) {
  const Scratch<Findings> findings(context, 1);
  fill_bytes(context, findings.data(), 0xff, sizeof(Findings));
  const std::int64_t count = std::max(arrays.major_count(), arrays.entries);
  for_each_index(context, count, [=, found = findings.data()] __device__(std::int64_t i) {
    if (i < arrays.major_count() && arrays.is_bad_major(i)) atomicMin(&found->first_bad_major, i);
    if (i >= arrays.entries) return;
    if (arrays.is_bad_minor(i)) atomicMin(&found->first_bad_minor, i);
    if (i > 0 && found->disorder == Findings::nothing && !follows_in_order(arrays, i)) found->disorder = 0;
  });
  return read_back(context, findings.data());
}

std::int64_t read_index(const Context& context, const Indices& indices, std::int64_t position) {
  if (indices.is_wide) return read_back(context, static_cast<const std::int64_t*>(indices.data) + position);
  return read_back(context, static_cast<const std::int32_t*>(indices.data) + position);
}

OwnedCsr import_ordered(const Context& context, const ForeignArrays& arrays) {
  OwnedCsr result(context, arrays.type, arrays.rows, arrays.cols);
  result.allocate_entries(context, arrays.entries);
  auto* offsets = result.offsets.data<std::int64_t>();
  auto* columns = result.columns.data<std::int32_t>();
  void* values = result.values.data();
  for_each_index(context, std::max(arrays.rows + 1, arrays.entries), [=] __device__(std::int64_t i) {
    if (i <= arrays.rows) {
      const auto is_above = [&](std::int64_t at) { return static_cast<std::int64_t>(arrays.major[at]) < i; };
      offsets[i] = arrays.is_compressed ? static_cast<std::int64_t>(arrays.major[i])
                                        : first_failing<std::int64_t>(0, arrays.entries, is_above);
    }
    if (i < arrays.entries) {
      columns[i] = static_cast<std::int32_t>(arrays.minor[i]);
      copy_element(arrays.type, values, i, arrays.values, i);
    }
  });
  return result;
}

void write_keys(const Context& context, const Csr& matrix, bool transposed, KeyFormat format, std::uint64_t* keys) {
  for_each_index(context, matrix.entries, [=] __device__(std::int64_t i) {
    const std::int64_t row = row_holding(matrix, i), col = matrix.columns[i];
    keys[i] = transposed ? format.key(col, row) : format.key(row, col);
  });
}

}  // namespace

LooseEntries::LooseEntries(const Context& context, std::int64_t row_count, std::int64_t col_count,
                           std::int64_t entry_count)
    : rows(row_count), cols(col_count), count(entry_count), format(rows, cols) {
  require(count <= most, "this would sort ", count, " entries; on a GPU the limit is ", most);
  keys = Scratch<std::uint64_t>(context, count);
}

OwnedCsr assemble(const Context& context, LooseEntries entries, Type type, const void* values, const Algebra& algebra) {
  const Scratch<std::int32_t> order = sort_entries(context, entries, 0);
  const std::uint64_t* keys = entries.keys.data();
  const std::int64_t count = entries.count;
  const Scratch<std::int64_t> rank_scratch(context, count + 1);
  std::int64_t* ranks = rank_scratch.data();
  for_each_index(context, count, [=] __device__(std::int64_t i) { ranks[i] = i == 0 || keys[i] != keys[i - 1]; });
  counts_to_offsets(context, ranks, count);
  const std::int64_t unique = read_back(context, ranks + count);
  if (unique == count) return gather_unique(context, entries, order.data(), type, values);

  OwnedCsr result(context, type, entries.rows, entries.cols);
  result.allocate_entries(context, unique);
  find_offsets(context, entries, ranks, result.offsets.data<std::int64_t>());
  const Scratch<std::int64_t> start_scratch(context, unique + 1);
  std::int64_t* run_starts = start_scratch.data();
  auto* columns = result.columns.data<std::int32_t>();
  for_each_index(context, count + 1, [=, format = entries.format] __device__(std::int64_t i) {
    if (i < count && ranks[i + 1] == ranks[i]) return;
    run_starts[ranks[i]] = i;
    if (i < count) columns[ranks[i]] = format.col(keys[i]);
  });

  // Each run of one key is a row of a matrix of ones. Its product with the values is balanced however long a run is,
  // and repeatable, which CUB's reduction by key is not.
  const Csr runs{type, unique, count, count, run_starts, order.data(), nullptr};
  multiply_dense(context, runs, *analyse(context, runs), row_major_view(values, type, count, 1),
                 {row_major_view(result.values.data(), type, unique, 1)}, algebra);
  wait(context.queue);  // An analysis must be idle when it goes.
  return result;
}

OwnedCsr import_arrays(const Context& context, const ForeignArrays& arrays) {
  const Findings found = inspect(context, arrays);
  if (found.first_bad_major != Findings::nothing) {
    const auto at = static_cast<std::int64_t>(found.first_bad_major);
    arrays.fail_major(at, read_index(context, arrays.major, at),
                      at > 0 ? read_index(context, arrays.major, at - 1) : 0);
  }
  if (found.first_bad_minor != Findings::nothing) {
    const auto at = static_cast<std::int64_t>(found.first_bad_minor);
    arrays.fail_minor(at, read_index(context, arrays.minor, at));
  }
  if (found.disorder == Findings::nothing) return import_ordered(context, arrays);

  LooseEntries entries(context, arrays.rows, arrays.cols, arrays.entries);
  for_each_index(context, arrays.entries,
                 [=, keys = entries.keys.data(), format = entries.format] __device__(std::int64_t i) {
                   keys[i] = format.key(row_of_entry(arrays, i), arrays.minor[i]);
                 });
  return assemble(context, std::move(entries), arrays.type, arrays.values, {});
}

OwnedCsr transpose(const Context& context, const Csr& matrix) {
  LooseEntries entries(context, matrix.cols, matrix.rows, matrix.entries);
  write_keys(context, matrix, true, entries.format, entries.keys.data());
  // The new columns are in order already, and the sort is stable.
  const Scratch<std::int32_t> order = sort_entries(context, entries, entries.format.col_bits);
  return gather_unique(context, entries, order.data(), Type::int32, nullptr);
}

OwnedCsr add(const Context& context, const Csr& a, const Csr& b, const Algebra& algebra) {
  LooseEntries entries(context, a.rows, a.cols, a.entries + b.entries);
  write_keys(context, a, false, entries.format, entries.keys.data());
  write_keys(context, b, false, entries.format, entries.keys.data() + a.entries);
  const std::int64_t size = size_of(a.type);
  const Scratch<std::byte> values(context, entries.count * size);
  copy_bytes(context, values.data(), a.values, a.entries * size);
  copy_bytes(context, values.data() + a.entries * size, b.values, b.entries * size);
  return assemble(context, std::move(entries), a.type, values.data(), algebra);
}

}  // namespace spmul::general::device
