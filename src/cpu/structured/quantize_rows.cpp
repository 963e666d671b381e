#include <algorithm>

#include "cpu/parallel.hpp"
#include "cpu/structured/backend.hpp"

namespace spmul::cpu {
namespace {

/// Enough work to pay for waking a thread.
constexpr std::int64_t elements_per_task = 1 << 15;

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
void quantize_range(const RowQuantization& call, std::int64_t first, std::int64_t last) {
  const auto& [x, quantized, scales] = call;
  const bool is_contiguous = x.has_contiguous_rows() && quantized.has_contiguous_rows();
  for (std::int64_t index = first; index < last; ++index) {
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
  const std::int64_t rows = call.x.batches * call.x.rows;
  const std::int64_t rows_per_task = ceil_div(elements_per_task, std::max<std::int64_t>(call.x.cols, 1));
  visit_types(call, [&]<class Wide, class Narrow>() {
    parallel_for(ceil_div(rows, rows_per_task), [&](std::int64_t task, int /*thread*/) {
      quantize_range<Wide, Narrow>(call, task * rows_per_task, std::min(rows, (task + 1) * rows_per_task));
    });
  });
}

}  // namespace spmul::cpu
