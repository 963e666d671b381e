// Each loop stops at a bad index, and returns false. The outer ones are not inlined, so that they have all the
// registers.
#include "cpu/general/checking_product.hpp"

#include <atomic>

#include "cpu/general/indices.hpp"
#include "cpu/general/pieces.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// The arrays in their own types. Indices are read as unsigned, so that one below the base is too large.
template <class Sum, class Index, int Base>
struct Entries {
  using Unsigned = std::make_unsigned_t<Index>;

  const Unsigned *majors, *minors;
  const Sum* values;
  std::uint64_t rows, cols, count;

  explicit Entries(const ForeignArrays& a)
      : majors(static_cast<const Unsigned*>(a.major.data)),
        minors(static_cast<const Unsigned*>(a.minor.data)),
        values(static_cast<const Sum*>(a.values)),
        rows(a.rows),
        cols(a.cols),
        count(a.entries) {}

  [[nodiscard]] std::uint64_t major(std::uint64_t at) const { return majors[at] - Base; }
  [[nodiscard]] std::uint64_t minor(std::uint64_t at) const { return minors[at] - Base; }

  /// Calls visit(place, minor, value) for `length` entries. `place` is the entry's in its group of four.
  template <class Visit>
  [[nodiscard, gnu::always_inline]] bool for_each(std::uint64_t at, std::uint64_t length, Visit visit) const {
    const auto step = [&](int place) __attribute__((always_inline)) {
      const std::uint64_t index = minor(at + place);
      if (index >= cols) [[unlikely]]
        return false;
      visit(place, index, values[at + place]);
      return true;
    };
    for (; length >= 4; length -= 4, at += 4) {
      if (!step(0) || !step(1) || !step(2) || !step(3)) return false;
    }
    return length == 0 || (step(0) && (length == 1 || (step(1) && (length == 2 || step(2)))));
  }

  /// Four sums are faster and more accurate than one.
  [[nodiscard, gnu::always_inline]] bool find_dot(std::uint64_t at, std::uint64_t length, const Sum* x,
                                                  Sum& dot) const {
    Sum sums[4]{};
    if (length < 4) {
      if (!for_each(at, length, [&](int, std::uint64_t col, Sum value) { sums[0] += value * x[col]; })) return false;
      dot = sums[0];
      return true;
    }
    if (!for_each(at, length, [&](int i, std::uint64_t col, Sum value) { sums[i] += value * x[col]; })) return false;
    dot = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return true;
  }
};

/// A long row is summed in parts, to keep it accurate.
template <class Arrays, class Sum>
[[gnu::noinline]] bool find_long_dot(const Arrays a, std::uint64_t at, std::uint64_t end, const Sum* x, Sum& dot) {
  if (end < at) return false;
  for (dot = {}; at < end; at += Piece::most_entries) {
    Sum part{};
    if (!a.find_dot(at, std::min<std::uint64_t>(end - at, Piece::most_entries), x, part)) return false;
    dot += part;
  }
  return true;
}

template <class Arrays, class Sum>
[[gnu::noinline]] bool multiply_rows(const Arrays a, Range rows, const Sum* x, Sum* __restrict y) {
  std::uint64_t at = a.major(rows.begin);
  if (at > a.count) return false;
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const std::uint64_t end = a.major(row + 1);
    if (end > a.count) return false;
    // A pointer that falls looks like a long row.
    if (end - at > Piece::most_entries) [[unlikely]] {
      if (!find_long_dot(a, at, end, x, y[row])) return false;
    } else if (!a.find_dot(at, end - at, x, y[row])) {
      return false;
    }
    at = end;
  }
  return true;
}

template <class Arrays, class Sum>
[[gnu::noinline]] bool add_columns(const Arrays a, const Sum* x, Sum* __restrict y) {
  for (std::uint64_t col = 0, at = 0; col < a.rows; ++col) {
    const std::uint64_t end = a.major(col + 1);
    const auto add = [y, factor = x[col]](int, std::uint64_t row, Sum value) { y[row] += value * factor; };
    if (end < at || end > a.count || !a.for_each(at, end - at, add)) return false;
    at = end;
  }
  return true;
}

template <class Arrays, class Sum>
[[gnu::noinline]] bool add_coordinates(const Arrays a, const Sum* x, Sum* __restrict y) {
#pragma GCC unroll 2
  for (std::uint64_t at = 0; at < a.count; ++at) {
    const std::uint64_t row = a.major(at), col = a.minor(at);
    if (row >= a.rows || col >= a.cols) return false;
    y[row] += a.values[at] * x[col];
  }
  return true;
}

template <class Sum, class Index, int Base>
bool multiply(const ForeignArrays& arrays, bool transposed, const Sum* x, Sum* y) {
  const Entries<Sum, Index, Base> a(arrays);
  if (arrays.is_compressed && !transposed) {
    std::atomic<bool> has_bad = false;
    for_each_range(arrays.rows, 1 + arrays.entries / arrays.rows, [&](Range rows) {
      if (!multiply_rows(a, rows, x, y)) has_bad = true;
    });
    return !has_bad;
  }
  std::fill_n(y, transposed ? a.cols : a.rows, Sum{});
  return transposed ? add_columns(a, x, y) : add_coordinates(a, x, y);
}

}  // namespace

bool multiply_while_checking(const ForeignArrays& arrays, bool transposed, const void* vector, void* result) {
  if (arrays.is_compressed && (arrays.is_bad_major(0) || arrays.is_bad_major(arrays.rows))) return false;
  return visit_sum_type(arrays.type, [&]<class Sum>() {
    return visit_indices(arrays.major, [&]<class Index>(const Index* /*major*/) {
      const auto from_base = arrays.major.base == 0 ? multiply<Sum, Index, 0> : multiply<Sum, Index, 1>;
      return from_base(arrays, transposed, static_cast<const Sum*>(vector), static_cast<Sum*>(result));
    });
  });
}

}  // namespace spmul::cpu
