// The operations that move entries without multiplying matrices.
#include <array>
#include <cstring>

#include "cpu/general/operations.hpp"
#include "cpu/general/ranges.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// Negative zero is zero, and NaN is not.
template <class T>
bool is_kept(T value) {
  if constexpr (is_complex_value<T>) {
    return value.real != 0 || value.imag != 0;
  } else {
    return to_sum(value) != 0;
  }
}

/// Calls visit(column, position in a, position in b) for the union of two rows. A row that lacks the column gives -1.
template <class Visit>
void merge_rows(const Csr& a, const Csr& b, std::int64_t row, Visit visit) {
  std::int64_t i = a.offsets[row], j = b.offsets[row];
  const std::int64_t a_end = a.offsets[row + 1], b_end = b.offsets[row + 1];
  while (i < a_end || j < b_end) {
    const bool is_in_a = j == b_end || (i < a_end && a.columns[i] <= b.columns[j]);
    const bool is_in_b = i == a_end || (j < b_end && b.columns[j] <= a.columns[i]);
    visit(is_in_a ? a.columns[i] : b.columns[j], is_in_a ? i : -1, is_in_b ? j : -1);
    i += is_in_a ? 1 : 0;
    j += is_in_b ? 1 : 0;
  }
}

}  // namespace

void GeneralBackend::export_indices(const Context& /*context*/, const Csr& matrix, const ForeignArrays& arrays) const {
  if (arrays.is_compressed) arrays.major.set(matrix.rows, matrix.entries);
  for_each_row(matrix.offsets, matrix.rows, [&](std::int64_t row) {
    if (arrays.is_compressed) arrays.major.set(row, matrix.offsets[row]);
    for (std::int64_t at = matrix.offsets[row]; at < matrix.offsets[row + 1]; ++at) {
      if (!arrays.is_compressed) arrays.major.set(at, row);
      arrays.minor.set(at, matrix.columns[at]);
    }
  });
}

OwnedCsr GeneralBackend::from_dense(const Context& context, const View& dense) const {
  OwnedCsr result(context, dense.type, dense.rows, dense.cols);
  auto* offsets = result.offsets.data<std::int64_t>();
  visit_element_type(dense.type, [&]<class T>() {
    for_each_range(dense.rows, dense.cols, [&](Range rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        std::int64_t length = 0;
        for (std::int64_t col = 0; col < dense.cols; ++col) length += is_kept(dense.at<T>(0, row, col)) ? 1 : 0;
        offsets[row + 1] = length;
      }
    });
    result.allocate_entries(context, lengths_to_offsets(offsets, dense.rows));
    for_each_range(dense.rows, dense.cols, [&](Range rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        // Every element is written, and a zero is then overwritten, so that no branch depends on the data.
        for (std::int64_t col = 0, at = offsets[row]; col < dense.cols && at < offsets[row + 1]; ++col) {
          const T value = dense.at<T>(0, row, col);
          result.columns.data<std::int32_t>()[at] = static_cast<std::int32_t>(col);
          result.values.data<T>()[at] = from_sum<T>(to_sum(value));
          at += is_kept(value) ? 1 : 0;
        }
      }
    });
  });
  return result;
}

void GeneralBackend::to_dense(const Context& /*context*/, const Csr& matrix, const View& dense,
                              Factor background) const {
  const View by_runs = dense.has_contiguous_rows() ? dense : dense.transposed();
  visit_element_type(matrix.type, [&]<class T>() {
    alignas(double) std::array<std::byte, sizeof(Complex<double>)> bytes{};
    background.store(bytes.data(), matrix.type, 0);
    for_each_run(by_runs, [&](std::int64_t row, Range cols) {
      // Local copies, which stores of bytes cannot be changing.
      const View view = by_runs;
      T value{};
      std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof(T));
      for (std::int64_t col = cols.begin; col < cols.end; ++col) view.at<T>(0, row, col) = value;
    });
    for_each_row(matrix.offsets, matrix.rows, [&](std::int64_t row) {
      for (std::int64_t at = matrix.offsets[row]; at < matrix.offsets[row + 1]; ++at) {
        dense.at<T>(0, row, matrix.columns[at]) = matrix.values_as<T>()[at];
      }
    });
  });
}

OwnedCsr GeneralBackend::transpose(const Context& context, const Csr& matrix) const {
  OwnedCsr result(context, position_type(matrix.entries), matrix.cols, matrix.rows);
  result.allocate_entries(context, matrix.entries);
  // A counting sort. Each row is filled from its end, which leaves its offset at its start.
  auto* offsets = result.offsets.data<std::int64_t>();
  std::fill_n(offsets, result.rows + 1, 0);
  for (std::int64_t at = 0; at < matrix.entries; ++at) ++offsets[matrix.columns[at]];
  std::partial_sum(offsets, offsets + result.rows + 1, offsets);
  const Indices positions{result.values.data(), result.type == Type::int64};
  for (std::int64_t row = matrix.rows - 1; row >= 0; --row) {
    for (std::int64_t at = matrix.offsets[row]; at < matrix.offsets[row + 1]; ++at) {
      const std::int64_t to = --offsets[matrix.columns[at]];
      result.columns.data<std::int32_t>()[to] = static_cast<std::int32_t>(row);
      positions.set(to, at);
    }
  }
  return result;
}

void GeneralBackend::permute(const Context& /*context*/, const Permutation& order, Type type, const void* from,
                             void* to) const {
  visit_element_type(type, [&]<class T>() {
    for_each_range(order.count, 1, [=](Range range) {
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        static_cast<T*>(to)[order.to(i)] = static_cast<const T*>(from)[order.from(i)];
      }
    });
  });
}

OwnedCsr GeneralBackend::add(const Context& context, const Csr& a, const Csr& b) const {
  OwnedCsr result(context, a.type, a.rows, a.cols);
  auto* offsets = result.offsets.data<std::int64_t>();
  for_each_row(a.offsets, a.rows, [&](std::int64_t row) {
    std::int64_t length = 0;
    merge_rows(a, b, row, [&](auto... /*entry*/) { ++length; });
    offsets[row + 1] = length;
  });
  result.allocate_entries(context, lengths_to_offsets(offsets, a.rows));
  visit_element_type(a.type, [&]<class T>() {
    const T *of_a = a.values_as<T>(), *of_b = b.values_as<T>();
    for_each_row(offsets, a.rows, [&](std::int64_t row) {
      std::int64_t at = offsets[row];
      merge_rows(a, b, row, [&](std::int32_t col, std::int64_t i, std::int64_t j) {
        T value = i < 0 ? of_b[j] : of_a[i];
        if (i >= 0 && j >= 0) value = from_sum<T>(to_sum(value) + to_sum(of_b[j]));
        result.columns.data<std::int32_t>()[at] = col;
        result.values.data<T>()[at++] = value;
      });
    });
  });
  return result;
}

OwnedCsr GeneralBackend::select(const Context& context, const Csr& matrix, std::int64_t* flags) const {
  flags[matrix.entries] = 0;
  std::exclusive_scan(flags, flags + matrix.entries + 1, flags, std::int64_t{0});
  const std::int64_t* ranks = flags;
  OwnedCsr result(context, matrix.type, matrix.rows, matrix.cols);
  result.allocate_entries(context, ranks[matrix.entries]);
  std::transform(matrix.offsets, matrix.offsets + matrix.rows + 1, result.offsets.data<std::int64_t>(),
                 [&](std::int64_t offset) { return ranks[offset]; });
  visit_element_type(matrix.type, [&]<class T>() {
    for_each_range(matrix.entries, 1, [&](Range range) {
      for (std::int64_t at = range.begin; at < range.end; ++at) {
        if (ranks[at + 1] == ranks[at]) continue;
        result.columns.data<std::int32_t>()[ranks[at]] = matrix.columns[at];
        result.values.data<T>()[ranks[at]] = matrix.values_as<T>()[at];
      }
    });
  });
  return result;
}

}  // namespace spmul::cpu
