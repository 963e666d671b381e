// A general sparse matrix, and the array library that it belongs to.
#pragma once

#include <memory>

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
  [[nodiscard]] nb::object empty(const Axes& shape, Type type) const;

  /// Orders this library's current stream after that of another on the same GPU.
  void wait_for(const Owner& other) const;
};

/// A view of contents that a product may replace. The interpreter's lock guards it.
///
/// The library allocates while it holds a matrix's mutex, and allocating takes the interpreter's lock. So every call
/// into the library, even for a size, is made without that lock.
class Sparse {
 public:
  Sparse(const Owner& owner, SparseMatrix matrix);

  [[nodiscard]] const Owner& owner() const { return owner_; }
  [[nodiscard]] Type type() const { return type_; }
  [[nodiscard]] const Axes& shape() const { return shape_; }

  /// The present contents, which stay as they are for as long as the caller holds them.
  [[nodiscard]] SparseMatrix matrix() const;
  [[nodiscard]] Operand operand() const { return {*contents_, operation_}; }

  [[nodiscard]] Sparse view(Operation operation) const;

  /// Every view of the old contents sees the new ones, which must have this one's shape, type and device.
  void replace(const Sparse& other);

 private:
  Owner owner_;
  std::shared_ptr<SparseMatrix> contents_;
  Operation operation_ = Operation::as_is;
  Type type_{};
  Axes shape_;
};

/// Calls `function` without the interpreter's lock.
template <class Function>
auto unlocked(const Function& function) {
  const nb::gil_scoped_release released;
  return function();
}

}  // namespace spmul::python
