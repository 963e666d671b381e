// A NumPy, PyTorch or CuPy array, viewed without a copy.
#pragma once

#include "axes.hpp"
#include "library.hpp"

namespace spmul::python {

/// Memory with a shape. Strides count elements.
struct Strided {
  const char* name = "";  ///< Of the argument, for errors.
  std::byte* data = nullptr;
  Type type{};
  Device device = host;
  Axes shape, strides;

  [[nodiscard]] int ndim() const { return shape.size(); }
  [[nodiscard]] bool is_empty() const { return std::ranges::find(shape, 0) != shape.end(); }

  /// The lowest address of an element, and the one after the highest.
  [[nodiscard]] std::pair<const std::byte*, const std::byte*> extent() const;

  /// An array of at most three axes as the library takes it. A vector is one row.
  [[nodiscard]] Dense matrix() const;

  /// Adds an axis of size 1 before the last `following` ones.
  void insert_axis(int following);
  void swap_last_axes();
  /// Stretches as NumPy does, or fails.
  void broadcast_to(const Axes& target);
};

/// Keeps the array alive, so it must be copied and destroyed with the interpreter's lock held.
struct Array : Strided {
  nb::object object;
  const Library* library = nullptr;

  /// An array to read. One whose memory does not hold its values as C would (lazily negated or conjugated, unaligned,
  /// byte-swapped) is copied first. One that autograd is tracking raises GradientError.
  static Array input(nb::handle object, const char* name);

  /// An array to write. One that is read-only, or that `input` would copy, is refused.
  static Array output(nb::handle object, const char* name);

  /// A new contiguous array of this one's library, on its device.
  [[nodiscard]] Array empty_beside(const Axes& new_shape, Type new_type, const char* new_name) const;

  /// Reads the address again, where the library can move an array's memory.
  void refresh();

  [[nodiscard]] Stream stream() const { return library->stream(device); }
};

}  // namespace spmul::python
