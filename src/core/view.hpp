// Operands as back ends see them, once src/api has checked them.
#pragma once

#include <cstddef>

#include "core/element.hpp"
#include "spmul/structured.hpp"

namespace spmul {

/// Where an operation runs. A GPU's index is resolved: it is never SPMUL_CURRENT_DEVICE.
struct Queue {
  Device device = host;
  Stream stream = nullptr;
};

/// Strides are in elements. A dimension of size 1, or one that was broadcast, has stride 0.
struct View {
  void* data = nullptr;
  Type type{};
  std::int64_t batches = 1, rows = 0, cols = 0;
  std::int64_t batch_stride = 0, row_stride = 0, col_stride = 0;

  [[nodiscard]] SPMUL_HOST_DEVICE bool is_present() const { return data != nullptr; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_empty() const { return rows == 0 || cols == 0; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool has_contiguous_rows() const { return col_stride == 1 || cols <= 1; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool has_contiguous_cols() const { return row_stride == 1 || rows <= 1; }

  /// Whether each row is contiguous and starts at a multiple of `bytes`.
  [[nodiscard]] SPMUL_HOST_DEVICE bool has_aligned_rows(int bytes) const {
    return has_contiguous_rows() && is_aligned(data, bytes) && (row_stride | batch_stride) * size_of(type) % bytes == 0;
  }

  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t offset(std::int64_t batch, std::int64_t row, std::int64_t col) const {
    return batch * batch_stride + row * row_stride + col * col_stride;
  }

  [[nodiscard]] SPMUL_HOST_DEVICE std::byte* address(std::int64_t batch, std::int64_t row, std::int64_t col) const {
    return static_cast<std::byte*>(data) + offset(batch, row, col) * size_of(type);
  }

  template <class T>
  [[nodiscard]] SPMUL_HOST_DEVICE T& at(std::int64_t batch, std::int64_t row, std::int64_t col) const {
    return static_cast<T*>(data)[offset(batch, row, col)];
  }

  template <class Real>
  [[nodiscard]] SPMUL_HOST_DEVICE Real load(std::int64_t batch, std::int64_t row, std::int64_t col) const {
    return load_real<Real>(data, type, offset(batch, row, col));
  }

  [[nodiscard]] SPMUL_HOST_DEVICE View transposed() const {
    return {data, type, batches, cols, rows, batch_stride, col_stride, row_stride};
  }
};

/// A packed 2:4 weight. Its format (structured/formats/format.hpp) says what the bytes mean.
struct PackedView {
  Type type{};
  Pattern pattern{};
  std::int64_t rows = 0, cols = 0;
  int bits = 0;        ///< The width of a quantized level, or 0.
  int scale_cols = 0;  ///< How many columns share a scale, or 0.
  std::byte* data = nullptr;
  std::int64_t batches = 1, batch_bytes = 0;  ///< A single weight has batch_bytes 0.
};

}  // namespace spmul
