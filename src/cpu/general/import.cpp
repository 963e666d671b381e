// From the caller's arrays to sorted, unique rows.
#include <atomic>
#include <vector>

#include "cpu/general/indices.hpp"
#include "cpu/general/operations.hpp"
#include "cpu/general/ranges.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// Copies the entries row by row, each row in the given order.
template <class T>
void copy_by_rows(const ForeignArrays& arrays, OwnedCsr& matrix) {
  auto* offsets = matrix.offsets.data<std::int64_t>();
  const auto copy = [&](std::int64_t from, std::int64_t to) {
    matrix.columns.data<std::int32_t>()[to] = static_cast<std::int32_t>(arrays.minor[from]);
    const T value = static_cast<const T*>(arrays.values)[from];
    if constexpr (std::is_same_v<T, Bool>) {
      matrix.values.data<T>()[to] = from_sum<T>(to_sum(value));
    } else {
      matrix.values.data<T>()[to] = value;
    }
  };
  if (arrays.is_compressed) {
    for (std::int64_t row = 0; row <= arrays.rows; ++row) offsets[row] = static_cast<std::int64_t>(arrays.major[row]);
    for_each_range(arrays.entries, 1, [&](Range range) {
      for (std::int64_t i = range.begin; i < range.end; ++i) copy(i, i);
    });
    return;
  }
  // A counting sort. Each row is filled from its end, which leaves its offset at its start.
  std::fill_n(offsets, arrays.rows + 1, 0);
  for (std::int64_t i = 0; i < arrays.entries; ++i) ++offsets[arrays.major[i]];
  std::partial_sum(offsets, offsets + arrays.rows + 1, offsets);
  for (std::int64_t i = arrays.entries - 1; i >= 0; --i) copy(i, --offsets[arrays.major[i]]);
}

/// Each column with its place in the row, so that repeats stay in order.
using Places = std::vector<std::pair<std::int32_t, std::int64_t>>;

Places sorted_places(const std::int32_t* columns, std::int64_t length) {
  Places places(length);
  for (std::int64_t i = 0; i < length; ++i) places[i] = {columns[i], i};
  std::ranges::sort(places);
  return places;
}

constexpr std::int32_t spare = -1;

/// Sorts a row and adds its repeats. The slots that this frees, at its end, are marked spare. Returns their number.
template <class T>
std::int64_t tidy_row(std::int32_t* columns, T* values, std::int64_t length) {
  if (std::adjacent_find(columns, columns + length, std::greater_equal()) == columns + length) return 0;
  const Places places = sorted_places(columns, length);
  const std::vector<T> given(values, values + length);
  std::int64_t kept = 0;
  for (auto place = places.begin(); place != places.end(); ++kept) {
    columns[kept] = place->first;
    SumOf<T> sum = to_sum(given[place->second]);
    for (++place; place != places.end() && place->first == columns[kept]; ++place) {
      sum += to_sum(given[place->second]);
    }
    values[kept] = from_sum<T>(sum);
  }
  std::fill(columns + kept, columns + length, spare);
  return length - kept;
}

OwnedCsr without_spares(const Context& context, const Csr& matrix) {
  OwnedCsr result(context, matrix.type, matrix.rows, matrix.cols);
  auto* offsets = result.offsets.data<std::int64_t>();
  for_each_row(matrix.offsets, matrix.rows, [&](std::int64_t row) {
    const std::int32_t* first = matrix.columns + matrix.offsets[row];
    offsets[row + 1] = std::find(first, first + matrix.length(row), spare) - first;
  });
  result.allocate_entries(context, lengths_to_offsets(offsets, matrix.rows));
  const int size = size_of(matrix.type);
  for_each_row(offsets, matrix.rows, [&](std::int64_t row) {
    const std::int64_t from = matrix.offsets[row], to = offsets[row], length = offsets[row + 1] - to;
    std::copy_n(matrix.columns + from, length, result.columns.data<std::int32_t>() + to);
    std::copy_n(matrix.values_as<std::byte>() + from * size, length * size,
                result.values.data<std::byte>() + to * size);
  });
  return result;
}

}  // namespace

OwnedCsr GeneralBackend::import_arrays(const Context& context, const ForeignArrays& arrays) const {
  check_indices(arrays);
  OwnedCsr matrix(context, arrays.type, arrays.rows, arrays.cols);
  matrix.allocate_entries(context, arrays.entries);
  const Csr view = matrix.view();
  std::atomic<bool> has_spares = false;
  visit_element_type(arrays.type, [&]<class T>() {
    copy_by_rows<T>(arrays, matrix);
    for_each_row(view.offsets, view.rows, [&](std::int64_t row) {
      const std::int64_t at = view.offsets[row];
      if (tidy_row(matrix.columns.data<std::int32_t>() + at, matrix.values.data<T>() + at, view.length(row)) > 0) {
        has_spares.store(true, std::memory_order_relaxed);
      }
    });
  });
  return has_spares ? without_spares(context, view) : std::move(matrix);
}

}  // namespace spmul::cpu
