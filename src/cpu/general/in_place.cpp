// One product with the caller's arrays. Sorting and copying them would take many times as long as the product, and it
// needs neither: its kernels take entries in any order, and repeats add by themselves.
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

/// For entries that do not lie by the rows of the result. One thread adds each entry's product to its row.
template <class Sum, class Index>
void scatter(const ForeignArrays& a, bool transposed, const View& b, const View& out) {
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
    const Index *rows = transposed ? minor : major, *cols = transposed ? major : minor;
    for (std::int64_t at = 0, end = a.entries; at < end; ++at) add(rows[at] - base, cols[at] - base, values[at]);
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

}  // namespace

bool GeneralBackend::multiply_arrays(const Context& context, const ForeignArrays& a, bool transposed, const View& b,
                                     const View& out) const {
  // With more columns, the threads and registers of the kernels by rows repay a sort.
  constexpr std::int64_t widest_scatter = 64;
  const bool is_by_rows = a.is_compressed && !transposed;
  const bool can_scatter = b.cols <= widest_scatter && b.has_contiguous_rows() && out.has_contiguous_rows();
  if (sum_type(a.type) != a.type || !(is_by_rows || can_scatter)) return false;
  check_indices(a);
  if (is_by_rows) {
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
    visit_indices(a.major, [&]<class Index>(const Index* /*major*/) { scatter<Sum, Index>(a, transposed, b, out); });
  });
  return true;
}

}  // namespace spmul::cpu
