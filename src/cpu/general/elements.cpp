#include "cpu/general/elements.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// Calls visit(row, column, index among the sums) in the order that suits `view`'s memory.
template <class Visit>
void for_each_element(const View& view, const Block& block, Visit visit) {
  const auto [rows, cols, stride] = block;
  if (std::abs(view.col_stride) <= std::abs(view.row_stride) ? cols.size() > 1 : rows.size() == 1) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const std::int64_t first = (row - rows.begin) * stride - cols.begin;
      for (std::int64_t col = cols.begin; col < cols.end; ++col) visit(row, col, first + col);
    }
    return;
  }
  // Down the columns, in strips whose sums stay in the first cache.
  constexpr std::int64_t strip = 64;
  for (std::int64_t top = rows.begin; top < rows.end; top += strip) {
    for (std::int64_t col = cols.begin; col < cols.end; ++col) {
      for (std::int64_t row = top; row < std::min(top + strip, rows.end); ++row) {
        visit(row, col, (row - rows.begin) * stride + col - cols.begin);
      }
    }
  }
}

template <class T>
void widen_block(const View& from, const Block& block, void* sums) {
  auto* to = static_cast<SumOf<T>*>(sums);
  if (block.stride > block.cols.size()) std::fill_n(to, block.rows.size() * block.stride, SumOf<T>{});
  for_each_element(from, block, [from, to](std::int64_t row, std::int64_t col, std::int64_t at) {
    to[at] = to_sum(from.at<T>(0, row, col));
  });
}

template <class T>
void finish_block(const void* sums, const Block& block, const Scaling& scaling) {
  const auto* from = static_cast<const SumOf<T>*>(sums);
  if (scaling.is_plain()) {
    for_each_element(scaling.out, block,
                     [out = scaling.out, from](std::int64_t row, std::int64_t col, std::int64_t at) {
                       out.at<T>(0, row, col) = from_sum<T>(from[at]);
                     });
  } else {
    for_each_element(scaling.out, block, [scaling, from](std::int64_t row, std::int64_t col, std::int64_t at) {
      scaling.store<T>(row, col, from[at]);
    });
  }
}

template <class Ring>
void add_sums(void* sums, const void* more, std::int64_t count, const Algebra& algebra) {
  using Sum = typename Ring::Sum;
  const Ring ring(algebra);
  auto* to = static_cast<Sum*>(sums);
  for (std::int64_t i = 0; i < count; ++i) to[i] = ring.add(to[i], static_cast<const Sum*>(more)[i]);
}

template <class Ring>
void multiply_rows_in_place(const Csr& a, const View& b, Range rows, const Scaling& scaling, const Algebra& algebra) {
  using T = typename Ring::Element;
  const Ring ring(algebra);
  for (std::int64_t col = 0; col < b.cols; ++col) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      auto sum = ring.identity();
      for (std::int64_t at = a.offsets[row]; at < a.offsets[row + 1]; ++at) {
        sum = ring.add(sum, ring.multiply(to_sum(a.values_as<T>()[at]), to_sum(b.at<T>(0, a.columns[at], col))));
      }
      scaling.store<T>(row, col, sum);
    }
  }
}

}  // namespace

ElementSteps element_steps(Type type, const Algebra& algebra) {
  return visit_ring(algebra, type, []<class Ring>() {
    using T = typename Ring::Element;
    return ElementSteps{widen_block<T>, finish_block<T>, add_sums<Ring>, multiply_rows_in_place<Ring>};
  });
}

}  // namespace spmul::cpu
