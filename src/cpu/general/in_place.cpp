// One product with the caller's arrays. Sorting and copying them would take many times as long as the product, and it
// needs neither: its kernels take entries in any order, and repeats add by themselves.
#include "core/error.hpp"
#include "cpu/general/checking_product.hpp"
#include "cpu/general/indices.hpp"
#include "cpu/general/operations.hpp"
#include "cpu/general/pieces.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// The indices themselves if they are zero-based and of type `Index`, or else a copy in `memory`.
template <class Index>
const Index* as_type(const Context& context, const Indices& indices, std::int64_t count, Buffer& memory) {
  if (indices.base == 0 && indices.is_wide == (sizeof(Index) == 8)) return static_cast<const Index*>(indices.data);
  memory = Buffer(context, count, sizeof(Index));
  visit_indices(indices, [&](const auto* from) {
    for_each_range(count, 1, [from, to = memory.data<Index>(), base = indices.base](Range range) {
      for (std::int64_t i = range.begin; i < range.end; ++i) to[i] = static_cast<Index>(from[i] - base);
    });
  });
  return memory.data<Index>();
}

/// For CSC and COO, whose entries do not lie by the rows of the result. One thread adds each entry's product to its
/// row.
template <class Sum, class Index>
void scatter(const ForeignArrays& a, const View& b, const View& out) {
  const auto *major = static_cast<const Index*>(a.major.data), *minor = static_cast<const Index*>(a.minor.data);
  const auto *values = static_cast<const Sum*>(a.values), *from = static_cast<const Sum*>(b.data);
  auto* to = static_cast<Sum*>(out.data);
  const std::int64_t base = a.major.base;
  const auto for_each_entry = [&](auto add) {
    if (a.is_compressed) {
      for (std::int64_t col = 0, at = 0; col < a.rows; ++col) {
        for (const std::int64_t end = major[col + 1] - base; at < end; ++at) add(minor[at] - base, col, values[at]);
      }
      return;
    }
    for (std::int64_t at = 0, end = a.entries; at < end; ++at) add(major[at] - base, minor[at] - base, values[at]);
  };
  const std::int64_t width = b.cols, from_stride = b.row_stride, to_stride = out.row_stride;
  if (width == 1) {
    for (std::int64_t row = 0; row < out.rows; ++row) to[row * to_stride] = Sum{};
    return for_each_entry(
        [=](std::int64_t row, std::int64_t col, Sum value) { to[row * to_stride] += value * from[col * from_stride]; });
  }
  for (std::int64_t row = 0; row < out.rows; ++row) std::fill_n(to + row * to_stride, width, Sum{});
  for_each_entry([=](std::int64_t row, std::int64_t col, Sum value) {
    Sum* __restrict sums = to + row * to_stride;
    for (std::int64_t i = 0; i < width; ++i) sums[i] += value * from[col * from_stride + i];
  });
}

/// For CSR times a vector, where the rows are too short for grouping their entries to pay.
template <class Sum, class Index>
void multiply_short_rows(const ForeignArrays& a, const View& b, const View& out) {
  const auto *major = static_cast<const Index*>(a.major.data), *minor = static_cast<const Index*>(a.minor.data);
  const auto *values = static_cast<const Sum*>(a.values), *x = static_cast<const Sum*>(b.data);
  for_each_range(a.rows, 2, [=, y = static_cast<Sum*>(out.data)](Range rows) {
    for (std::int64_t row = rows.begin, at = major[row]; row < rows.end; ++row) {
      Sum sum{};
      for (const std::int64_t end = major[row + 1]; at < end; ++at) {
        sum += values[at] * x[minor[at]];
        asm("" : "+r"(at));  // Keeps the loop scalar. A vector one takes longer to start than such a row does.
      }
      y[row] = sum;
    }
  });
}

/// The result waits in scratch memory until every index has passed.
void multiply_vector(const Context& context, const GeneralBackend& backend, const ForeignArrays& a, bool transposed,
                     const View& b, const View& out) {
  const Buffer sums(context, out.rows, size_of(a.type));
  if (!multiply_while_checking(a, transposed, b.data, sums.data())) {
    check_indices(a);
    fail(Status::argument, "the indices changed while they were being read");
  }
  backend.combine(context, Combination::cast(row_major_view(sums.data(), a.type, out.rows, 1), out));
}

}  // namespace

bool GeneralBackend::multiply_arrays(const Context& context, const ForeignArrays& a, bool transposed, const View& b,
                                     const View& out) const {
  // With more columns, the threads and registers of the kernels by rows repay a sort.
  constexpr std::int64_t widest_scatter = 64;
  const bool is_by_rows = a.is_compressed && !transposed;
  const bool can_scatter = b.cols <= widest_scatter && b.has_contiguous_rows() && out.has_contiguous_rows();
  if (sum_type(a.type) != a.type || !(is_by_rows || can_scatter)) return false;
  // With very few entries a row, copying the result would cost more than reading the indices twice.
  const bool is_vector = b.cols == 1 && b.has_contiguous_cols();
  if (is_vector && a.entries > 2 * out.rows) {
    multiply_vector(context, *this, a, transposed, b, out);
    return true;
  }
  check_indices(a);
  if (is_by_rows && !(is_vector && a.major.base == 0 && out.has_contiguous_cols())) {
    Buffer offsets, columns;
    const Csr matrix{a.type,
                     a.rows,
                     a.cols,
                     a.entries,
                     as_type<std::int64_t>(context, a.major, a.rows + 1, offsets),
                     as_type<std::int32_t>(context, a.minor, a.entries, columns),
                     a.values};
    const Pieces pieces(matrix);
    multiply_dense(context, matrix, &pieces, b, {out}, {});
    return true;
  }
  visit_sum_type(a.type, [&]<class Sum>() {
    visit_indices(a.major, [&]<class Index>(const Index* /*major*/) {
      is_by_rows ? multiply_short_rows<Sum, Index>(a, b, out) : scatter<Sum, Index>(a, b, out);
    });
  });
  return true;
}

}  // namespace spmul::cpu
