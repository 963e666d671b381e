// An array library (NumPy, PyTorch or CuPy) as the binding sees it.
#pragma once

#include "axes.hpp"
#include "dlpack.hpp"
#include "errors.hpp"

namespace spmul::python {

/// What is known about one Python class of arrays. It lives as long as the process.
struct Library {
  nb::handle adapter;                             ///< A spmul._core.arrays.Library, which does whatever is not urgent.
  nb::handle empty_beside;                        ///< The adapter's method of that name.
  const dlpack::ExchangeApi* exchange = nullptr;  ///< Set for plain PyTorch tensors, which are then read in C.
  bool is_plain_numpy = false;                    ///< So are these, through the buffer protocol.
  nb::handle is_grad_enabled;                     ///< PyTorch's function, if `exchange` is set.

  /// Null if `object` is no array.
  static const Library* of(nb::handle object);

  /// Calls a method of the adapter.
  template <class... Arguments>
  nb::object call(const char* method, const Arguments&... arguments) const {
    return in_python([&] { return adapter.attr(method)(arguments...); });
  }

  /// A new contiguous array.
  [[nodiscard]] nb::object empty(const Axes& shape, Type type, Device device) const;

  /// The library's current stream on `device`.
  [[nodiscard]] Stream stream(Device device) const;
};

/// A member of spmul._core.arrays.Type.
nb::object to_python(Type type);

/// How spmul._core.arrays names a device: a GPU's index, or None for the CPU.
inline nb::object gpu_index(Device device) {
  return device.kind == SPMUL_CUDA ? nb::object(nb::int_(device.index)) : nb::none();
}

}  // namespace spmul::python
