// Dense matrices in many layouts, with a copy on the host and one on the device under test.
#pragma once

#include <random>

#include "api/structured/checks.hpp"
#include "core/structured/formats/two_four.hpp"
#include "core/view.hpp"
#include "support/device.hpp"

namespace spmul::test {

class Random {
 public:
  explicit Random(std::uint32_t seed) : engine_(seed) {}

  int between(int least, int most) { return least + static_cast<int>(engine_() % (most - least + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  double real() { return static_cast<double>(engine_()) / (1U << 31) - 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

enum class Layout : std::uint8_t {
  rows,         ///< Row-major, with no gaps.
  padded_rows,  ///< Each row starts at a multiple of 16 bytes, after a gap.
  padded_cols,  ///< Likewise each column.
  unaligned,    ///< Row-major, from an odd element on.
  scattered,    ///< Every other element, with the rows in reverse.
};

struct Shape {
  std::int64_t rows, cols, batches = 1;
};

/// Whatever no element covers is 0xFF, which is NaN in every floating-point type.
class Matrix {
 public:
  Matrix(Device device, Type type, Shape shape, Layout layout = Layout::rows)
      : view_(arrange(type, shape, layout, first_)),
        bytes_(size_for(view_, first_), std::byte{0xFF}),
        buffer_(device, bytes_.size()) {}

  /// Sets each element to value(batch, row, col).
  template <class Value>
  Matrix& fill(Value value) {
    const View to = host_view();
    for_each([&](auto b, auto r, auto c) {
      if (to.type != Type::int64) return store_real<double>(to.data, to.type, to.offset(b, r, c), value(b, r, c));
      to.at<std::int64_t>(b, r, c) = static_cast<std::int64_t>(value(b, r, c));
    });
    return upload();
  }

  Matrix& upload() {
    buffer_.write(bytes_);
    return *this;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (std::int64_t batch = 0; batch < view_.batches; ++batch) {
      for (std::int64_t row = 0; row < view_.rows; ++row) {
        for (std::int64_t col = 0; col < view_.cols; ++col) visit(batch, row, col);
      }
    }
  }

  [[nodiscard]] const Bytes& host_bytes() const { return bytes_; }
  [[nodiscard]] Bytes device_bytes() const { return buffer_.read(); }

  /// Broadcast along each axis of size 1, as the back ends see a matrix.
  [[nodiscard]] View view_of(const Bytes& bytes) const {
    View view = view_;
    view.data = const_cast<std::byte*>(bytes.data()) + first_ * size_of(view.type);
    if (view.batches == 1) view.batch_stride = 0;
    if (view.rows == 1) view.row_stride = 0;
    if (view.cols == 1) view.col_stride = 0;
    return view;
  }
  [[nodiscard]] View host_view() const { return view_of(bytes_); }

  [[nodiscard]] Dense dense() const {
    const View& v = view_;
    return {buffer_.data() + first_ * size_of(v.type),
            buffer_.size(),
            v.type,
            buffer_.device(),
            v.rows,
            v.cols,
            v.row_stride,
            v.col_stride,
            v.batches,
            v.batch_stride};
  }

 private:
  static View arrange(Type type, Shape shape, Layout layout, std::int64_t& first) {
    const auto [rows, cols, batches] = shape;
    const auto padded = [](std::int64_t size) { return round_up(size + 1, 16); };
    first = layout == Layout::unaligned ? 1 : 0;
    switch (layout) {
      case Layout::rows: return {nullptr, type, batches, rows, cols, rows * cols, cols, 1};
      case Layout::padded_rows: return {nullptr, type, batches, rows, cols, (rows + 1) * padded(cols), padded(cols), 1};
      case Layout::padded_cols: return {nullptr, type, batches, rows, cols, (cols + 1) * padded(rows), 1, padded(rows)};
      case Layout::unaligned: return {nullptr, type, batches, rows, cols, rows * (cols + 3), cols + 3, 1};
      default:
        first = std::max<std::int64_t>(rows - 1, 0) * 2 * cols;
        return {nullptr, type, batches, rows, cols, rows * 2 * cols, -2 * cols, 2};
    }
  }

  static std::size_t size_for(const View& view, std::int64_t first) {
    const std::int64_t last = view.offset(view.batches - 1, view.row_stride < 0 ? 0 : view.rows - 1, view.cols - 1);
    return (first + (view.is_empty() ? 1 : last + 1)) * size_of(view.type);
  }

  std::int64_t first_ = 0;
  View view_;
  Bytes bytes_;
  Buffer buffer_;
};

/// A buffer for a dense weight's compressed form.
class PackedWeight {
 public:
  explicit PackedWeight(const Dense& weight, Pattern pattern = Pattern::two_of_four, int bits = 0, int group_size = 0)
      : packed_{nullptr,        0, weight.type, weight.device, weight.rows, weight.cols, pattern,
                weight.batches, 0, bits,        group_size},
        buffer_(weight.device, packed_bytes(packed_)) {
    packed_.data = buffer_.data();
    packed_.bytes = buffer_.size();
  }

  static PackedWeight of(const Matrix& weight, Pattern pattern = Pattern::two_of_four, int bits = 0,
                         int group_size = 0) {
    PackedWeight result(weight.dense(), pattern, bits, group_size);
    compress(weight.dense(), result.packed());
    return result;
  }

  [[nodiscard]] const Packed& packed() const { return packed_; }
  [[nodiscard]] const Buffer& buffer() const { return buffer_; }

  [[nodiscard]] PackedView view_of(Bytes& bytes) const {
    PackedView view = api::check_packed_layout(detail::to_c(packed_), "weight");
    view.data = bytes.data();
    return view;
  }

 private:
  Packed packed_;
  Buffer buffer_;
};

/// Fills a weight with value(), in each of the patterns that a group can have, those with fewer nonzeros too.
template <class Value>
void fill_pruned(Matrix& weight, Pattern pattern, Random& random, Value value) {
  const int size = group_size_of(pattern);
  int mask = 0;
  weight.fill([&](std::int64_t, std::int64_t, std::int64_t col) {
    if (col % size == 0)
      mask = size == 2 ? random.between(0, 2) : random.pick({3, 5, 6, 9, 10, 12, 3, 5, 6, 9, 10, 12, 0, 1, 2, 4, 8});
    return (mask >> col % size & 1) != 0 ? value() : (col % 3 == 0 ? -0.0 : 0.0);
  });
}

}  // namespace spmul::test
