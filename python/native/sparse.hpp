// A general sparse matrix, and the array library that it belongs to.
#pragma once

#include "array.hpp"
#include "spmul/general.hpp"

namespace spmul::python {

/// Where a matrix lives. On a GPU its memory comes from the library, and its work goes on the library's current stream.
struct Owner {
  const Library* library;
  Device device;

  explicit Owner(const Array& array) : library(array.library), device(array.device) {}

  [[nodiscard]] Stream stream() const { return library->stream(device); }
  [[nodiscard]] SparseOptions options() const;
  [[nodiscard]] nb::object empty(const Axes& shape, Type type) const { return library->empty(shape, type, device); }

  /// Orders this library's current stream after that of another on the same GPU.
  void wait_for(const Owner& other) const;
};

/// A matrix, or a view of one, with what is cheap to keep beside it.
struct Sparse {
  Owner owner;
  SparseMatrix matrix;
  Type type = matrix.type();
  Axes shape = Axes(std::array{matrix.rows(), matrix.cols()}.data(), 2);
  nb::object lent{};  ///< The array whose values it reads, if they are not its own.
};

/// The three contiguous vectors of a layout. The caller has checked their lengths, and that the indices have one type.
SparseArrays arrays_of(int layout, const Axes& shape, const Array& rows, const Array& cols, const Array& values);

/// Python has made it a complex number, a float, or an integer that fits 64 bits.
Scalar to_scalar(nb::handle number);

}  // namespace spmul::python
