#include <algorithm>

#include "cpu/parallel.hpp"
#include "cpu/structured/backend.hpp"

namespace spmul::cpu {
namespace {

/// Returns the scale. Inlined so that a caller's constant strides let the loops vectorise.
template <class Wide, class Narrow>
[[gnu::always_inline]] inline float quantize_row(const Wide* x, std::int64_t x_stride, Narrow* quantized,
                                                 std::int64_t quantized_stride, std::int64_t cols) {
  std::uint32_t largest = 0;
  for (std::int64_t col = 0; col < cols; ++col) largest = std::max(largest, magnitude_key(x[col * x_stride]));
  const float scale = row_scale<Wide, Narrow>(largest), reciprocal = 1 / scale;
  for (std::int64_t col = 0; col < cols; ++col) {
    quantized[col * quantized_stride] = quantize_value<Narrow>(x[col * x_stride], reciprocal);
  }
  return scale;
}

template <class Wide, class Narrow>
void quantize_range(const RowQuantization& call, Range rows) {
  const auto& [x, quantized, scales] = call;
  const bool is_contiguous = x.has_contiguous_rows() && quantized.has_contiguous_rows();
  for (std::int64_t index = rows.begin; index < rows.end; ++index) {
    const std::int64_t batch = index / x.rows, row = index % x.rows;
    const Wide* from = static_cast<const Wide*>(x.data) + x.offset(batch, row, 0);
    Narrow* to = static_cast<Narrow*>(quantized.data) + quantized.offset(batch, row, 0);
    scales.at<float>(batch, row, 0) = is_contiguous
                                          ? quantize_row(from, 1, to, 1, x.cols)
                                          : quantize_row(from, x.col_stride, to, quantized.col_stride, x.cols);
  }
}

}  // namespace

void quantize_rows(const RowQuantization& call) {
  visit_types(call, [&]<class Wide, class Narrow>() {
    for_each_range(call.x.batches * call.x.rows, call.x.cols,
                   [&](Range rows) { quantize_range<Wide, Narrow>(call, rows); });
  });
}

}  // namespace spmul::cpu
