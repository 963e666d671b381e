#include "reference/general/backend.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

namespace spmul::reference {

using namespace general;

namespace {

/// An entry on its way into a matrix.
struct Entry {
  std::int64_t row, col;
  const void* value;
};

const void* element(const void* data, Type type, std::int64_t index) {
  return static_cast<const std::byte*>(data) + index * size_of(type);
}

/// Calls visit(row, position) for each entry, in order.
template <class Visit>
void for_each_entry(const Csr& matrix, Visit visit) {
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    for (std::int64_t at = matrix.offsets[row]; at < matrix.offsets[row + 1]; ++at) visit(row, at);
  }
}

void append_entries(const Csr& matrix, std::vector<Entry>& entries) {
  for_each_entry(matrix, [&](std::int64_t row, std::int64_t at) {
    entries.push_back({row, matrix.columns[at], element(matrix.values, matrix.type, at)});
  });
}

/// Sorts the entries and adds repeats.
OwnedCsr assemble(const Context& context, Type type, std::int64_t rows, std::int64_t cols, std::vector<Entry> entries) {
  const auto place = [](const Entry& entry) { return std::pair(entry.row, entry.col); };
  std::ranges::stable_sort(entries, {}, place);
  const auto is_repeat = [&](std::size_t i) { return i > 0 && place(entries[i]) == place(entries[i - 1]); };

  OwnedCsr result(context, type, rows, cols);
  auto* offsets = result.offsets.data<std::int64_t>();
  std::fill_n(offsets, rows + 1, 0);
  for (std::size_t i = 0; i < entries.size(); ++i) offsets[entries[i].row + 1] += is_repeat(i) ? 0 : 1;
  std::partial_sum(offsets, offsets + rows + 1, offsets);
  result.allocate_entries(context, offsets[rows]);

  visit_element_type(type, [&]<class T>() {
    SumOf<T> sum{};
    std::int64_t at = -1;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const SumOf<T> value = to_sum(*static_cast<const T*>(entries[i].value));
      sum = is_repeat(i) ? sum + value : value;
      at += is_repeat(i) ? 0 : 1;
      result.columns.data<std::int32_t>()[at] = static_cast<std::int32_t>(entries[i].col);
      result.values.data<T>()[at] = from_sum<T>(sum);
    }
  });
  return result;
}

/// Calls visit(position in a, position in b) for each product in one row of a b.
template <class Visit>
void for_each_product(const Csr& a, const Csr& b, std::int64_t row, Visit visit) {
  for (std::int64_t i = a.offsets[row]; i < a.offsets[row + 1]; ++i) {
    for (std::int64_t j = b.offsets[a.columns[i]]; j < b.offsets[a.columns[i] + 1]; ++j) visit(i, j);
  }
}

std::int64_t product_row_length(const Csr& a, const Csr& b, std::int64_t row) {
  if (a.length(row) == 1) return b.length(a.columns[a.offsets[row]]);
  std::vector<std::int32_t> columns;
  for_each_product(a, b, row, [&](std::int64_t /*i*/, std::int64_t j) { columns.push_back(b.columns[j]); });
  std::ranges::sort(columns);
  return std::unique(columns.begin(), columns.end()) - columns.begin();
}

}  // namespace

OwnedCsr GeneralBackend::import_arrays(const Context& context, const ForeignArrays& arrays) const {
  for (std::int64_t i = 0; i < arrays.major_count(); ++i) {
    if (arrays.is_bad_major(i)) arrays.fail_major(i, arrays.major.raw(i), i > 0 ? arrays.major.raw(i - 1) : 0);
  }
  std::vector<Entry> entries(arrays.entries);
  std::int64_t row = 0;
  for (std::int64_t i = 0; i < arrays.entries; ++i) {
    if (arrays.is_bad_minor(i)) arrays.fail_minor(i, arrays.minor.raw(i));
    if (!arrays.is_compressed) row = static_cast<std::int64_t>(arrays.major[i]);
    while (arrays.is_compressed && static_cast<std::int64_t>(arrays.major[row + 1]) <= i) ++row;
    entries[i] = {row, static_cast<std::int64_t>(arrays.minor[i]), element(arrays.values, arrays.type, i)};
  }
  return assemble(context, arrays.type, arrays.rows, arrays.cols, std::move(entries));
}

void GeneralBackend::export_indices(const Context& /*context*/, const Csr& matrix, const ForeignArrays& arrays) const {
  for (std::int64_t row = 0; arrays.is_compressed && row <= matrix.rows; ++row) {
    arrays.major.set(row, matrix.offsets[row]);
  }
  for_each_entry(matrix, [&](std::int64_t row, std::int64_t at) {
    if (!arrays.is_compressed) arrays.major.set(at, row);
    arrays.minor.set(at, matrix.columns[at]);
  });
}

OwnedCsr GeneralBackend::from_dense(const Context& context, const View& dense) const {
  std::vector<Entry> entries;
  for (std::int64_t row = 0; row < dense.rows; ++row) {
    for (std::int64_t col = 0; col < dense.cols; ++col) {
      const void* value = element(dense.data, dense.type, dense.offset(0, row, col));
      if (is_nonzero(value, dense.type, 0)) entries.push_back({row, col, value});
    }
  }
  return assemble(context, dense.type, dense.rows, dense.cols, std::move(entries));
}

void GeneralBackend::to_dense(const Context& /*context*/, const Csr& matrix, const View& dense,
                              Factor background) const {
  visit_element_type(matrix.type, [&]<class T>() {
    for (std::int64_t row = 0; row < dense.rows; ++row) {
      for (std::int64_t col = 0; col < dense.cols; ++col)
        background.store(dense.data, dense.type, dense.offset(0, row, col));
    }
    for_each_entry(matrix, [&](std::int64_t row, std::int64_t at) {
      dense.at<T>(0, row, matrix.columns[at]) = matrix.values_as<T>()[at];
    });
  });
}

OwnedCsr GeneralBackend::transpose(const Context& context, const Csr& matrix) const {
  const Type type = position_type(matrix.entries);
  const Buffer positions(context, matrix.entries, size_of(type));
  for (std::int64_t i = 0; i < matrix.entries; ++i) Indices{positions.data(), type == Type::int64}.set(i, i);
  std::vector<Entry> entries;
  append_entries(matrix.with_values(type, positions.data()), entries);
  for (Entry& entry : entries) std::swap(entry.row, entry.col);
  return assemble(context, type, matrix.cols, matrix.rows, std::move(entries));
}

void GeneralBackend::permute(const Context& /*context*/, const Permutation& order, Type type, const void* from,
                             void* to) const {
  visit_element_type(type, [&]<class T>() {
    for (std::int64_t i = 0; i < order.count; ++i) {
      static_cast<T*>(to)[order.to(i)] = static_cast<const T*>(from)[order.from(i)];
    }
  });
}

OwnedCsr GeneralBackend::add(const Context& context, const Csr& a, const Csr& b) const {
  std::vector<Entry> entries;
  append_entries(a, entries);
  append_entries(b, entries);
  return assemble(context, a.type, a.rows, a.cols, std::move(entries));
}

OwnedCsr GeneralBackend::select(const Context& context, const Csr& matrix, std::int64_t* flags) const {
  std::vector<Entry> entries;
  for_each_entry(matrix, [&](std::int64_t row, std::int64_t at) {
    if (flags[at] != 0) entries.push_back({row, matrix.columns[at], element(matrix.values, matrix.type, at)});
  });
  return assemble(context, matrix.type, matrix.rows, matrix.cols, std::move(entries));
}

void GeneralBackend::combine(const Context& /*context*/, const Combination& combination) const {
  visit_wide_type(combination.type, [&]<class Wide>() {
    for (std::int64_t row = 0; row < combination.out.rows; ++row) {
      for (std::int64_t col = 0; col < combination.out.cols; ++col) combination.apply<Wide>(row, col);
    }
  });
}

void GeneralBackend::multiply_dense(const Context& /*context*/, const Csr& a, const Analysis* /*analysis*/,
                                    const View& b, const Scaling& scaling, const Algebra& algebra) const {
  visit_ring(algebra, a.type, [&]<class Ring>() {
    using T = typename Ring::Element;
    const Ring ring(algebra);
    for (std::int64_t row = 0; row < a.rows; ++row) {
      for (std::int64_t col = 0; col < b.cols; ++col) {
        auto sum = ring.identity();
        for (std::int64_t at = a.offsets[row]; at < a.offsets[row + 1]; ++at) {
          sum = ring.add(sum, ring.multiply(to_sum(a.values_as<T>()[at]), to_sum(b.at<T>(0, a.columns[at], col))));
        }
        scaling.store<T>(row, col, sum);
      }
    }
  });
}

SparseResult GeneralBackend::multiply_sparse(const Context& context, const SparseProduct& product) const {
  const Csr &a = product.a, &b = product.b;
  OwnedCsr result(context, product.type, a.rows, b.cols);
  auto* offsets = result.offsets.data<std::int64_t>();
  offsets[0] = 0;
  for (std::int64_t row = 0; row < a.rows; ++row) offsets[row + 1] = offsets[row] + product_row_length(a, b, row);
  result.allocate_entries(context, offsets[a.rows]);

  visit_ring(product.algebra, product.type, [&]<class Ring>() {
    using T = typename Ring::Element;
    using Sum = typename Ring::Sum;
    const Ring ring(product.algebra);
    for (std::int64_t row = 0; row < a.rows; ++row) {
      std::map<std::int32_t, Sum> sums;
      for_each_product(a, b, row, [&](std::int64_t i, std::int64_t j) {
        Sum& sum = sums.try_emplace(b.columns[j], ring.identity()).first->second;
        sum = ring.add(sum, ring.multiply(a.values_as<Sum>()[i], b.values_as<Sum>()[j]));
      });
      std::int64_t at = offsets[row];
      for (const auto& [col, sum] : sums) {
        result.columns.data<std::int32_t>()[at] = col;
        result.values.data<T>()[at++] = from_sum<T>(sum);
      }
    }
  });
  return {std::move(result), nullptr};
}

Buffer GeneralBackend::multiply_again(const Context& context, const SparseProduct& product, const Csr& /*pattern*/,
                                      const Analysis* /*plan*/) const {
  return multiply_sparse(context, product).matrix.values;
}

void GeneralBackend::sample_dense(const Context& /*context*/, const Sampling<View>& sampling,
                                  const Analysis* /*analysis*/) const {
  const View &a = sampling.a, &b = sampling.b;
  visit_element_type(a.type, [&]<class T>() {
    for_each_entry(sampling.pattern, [&](std::int64_t row, std::int64_t at) {
      SumOf<T> sum{};
      for (std::int64_t k = 0; k < a.cols; ++k) {
        sum += to_sum(a.at<T>(0, row, k)) * to_sum(b.at<T>(0, sampling.pattern.columns[at], k));
      }
      static_cast<T*>(sampling.values)[at] = from_sum<T>(sum);
    });
  });
}

void GeneralBackend::sample_sparse(const Context& /*context*/, const Sampling<Csr>& sampling, const Algebra& algebra,
                                   std::int64_t* flags) const {
  const Csr &a = sampling.a, &b = sampling.b;
  visit_sum_ring(algebra, a.type, [&]<class Ring>() {
    using Sum = typename Ring::Sum;
    const Ring ring(algebra);
    for_each_entry(sampling.pattern, [&](std::int64_t row, std::int64_t at) {
      const std::int32_t col = sampling.pattern.columns[at];
      const std::int32_t* last = b.columns + b.offsets[col + 1];
      Sum sum = ring.identity();
      bool has_terms = false;
      for (std::int64_t i = a.offsets[row]; i < a.offsets[row + 1]; ++i) {
        const std::int32_t* found = std::lower_bound(b.columns + b.offsets[col], last, a.columns[i]);
        if (found == last || *found != a.columns[i]) continue;
        sum = ring.add(sum, ring.multiply(a.values_as<Sum>()[i], b.values_as<Sum>()[found - b.columns]));
        has_terms = true;
      }
      static_cast<Sum*>(sampling.values)[at] = sum;
      if (flags != nullptr) flags[at] = has_terms ? 1 : 0;
    });
  });
}

}  // namespace spmul::reference
