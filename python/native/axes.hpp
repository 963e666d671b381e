// Shapes and strides of any rank, held without allocating.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <ostream>

#include "errors.hpp"

namespace spmul::python {

/// A number for each axis. As in Python, a negative index counts from the end.
class Axes {
 public:
  static constexpr int capacity = 16;

  Axes() = default;
  Axes(const std::int64_t* first, int count) {
    for (int i = 0; i < count; ++i) push_back(first[i]);
  }
  explicit Axes(nb::handle sequence) {
    for (const nb::handle value : sequence) push_back(nb::cast<std::int64_t>(value));
  }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? axis + size_ : axis]; }
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? axis + size_ : axis]; }
  bool operator==(const Axes& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  void push_back(std::int64_t value) {
    if (size_ == capacity) fail(Status::argument, "an array has too many dimensions; expected at most ", capacity);
    values_[size_++] = value;
  }

  /// Puts `value` before the last `following` numbers.
  void insert(int following, std::int64_t value) {
    push_back(value);
    std::rotate(values_.begin() + size_ - 1 - following, values_.begin() + size_ - 1, values_.begin() + size_);
  }

  [[nodiscard]] Axes without_last(int count) const { return {begin(), size_ - count}; }

  [[nodiscard]] nb::tuple to_tuple() const {
    auto tuple = nb::steal<nb::tuple>(PyTuple_New(size_));
    for (int i = 0; i < size_; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(values_[i]));
    return tuple;
  }

  friend std::ostream& operator<<(std::ostream& out, const Axes& axes) {
    out << '[';
    for (int i = 0; i < axes.size(); ++i) out << (i > 0 ? ", " : "") << axes[i];
    return out << ']';
  }

 private:
  std::array<std::int64_t, capacity> values_{};
  int size_ = 0;
};

}  // namespace spmul::python
