// Memory that one call takes from an array's library.
#pragma once

#include <memory>

#include "array.hpp"

namespace spmul::python {

/// The libraries' allocators are ordered on the current stream, so it may be dropped before a GPU's work on it ends.
class Scratch {
 public:
  /// Contiguous bytes on the device of `beside`, aligned to at least 16.
  Scratch(const Array& beside, const Axes& shape);

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  struct Release {
    void operator()(dlpack::OwnedTensor* tensor) const { tensor->release(tensor); }
  };

  std::unique_ptr<dlpack::OwnedTensor, Release> tensor_;
  nb::object array_;
  std::byte* data_ = nullptr;
};

}  // namespace spmul::python
