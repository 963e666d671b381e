// A compressed weight, or an array of them, in a buffer that an array library owns.
#pragma once

#include "array.hpp"
#include "spmul/structured.hpp"

namespace spmul::python {

class Weight {
 public:
  /// `buffer` is a contiguous vector of bytes, and `shape` is [..., out, in]. A caller that keeps the buffer alive
  /// for its streams, as one must with any tensor, saves time by clearing `records_streams`.
  Weight(nb::handle buffer, int type, nb::handle shape, int pattern, int bits, int group_size, bool records_streams);

  [[nodiscard]] const Axes& shape() const { return shape_; }
  [[nodiscard]] Type type() const { return layout_.type; }
  [[nodiscard]] int group_size() const { return layout_.group_size; }

  /// The buffer, at its present address.
  const Array& buffer();

  /// The buffer as [..., bytes of one weight].
  Strided bytes();

  /// The library's view of [batches, bytes of one weight].
  [[nodiscard]] Packed packed(const Strided& batch) const;

  /// Tells the buffer's library that its current stream reads the buffer, so that the weight may be dropped at once.
  /// `current` is the stream of `beside`.
  void record_stream(const Array& beside, Stream current);

 private:
  Array buffer_;
  Axes shape_;
  Packed layout_;  ///< Of one weight.
  std::int64_t total_bytes_;
  bool records_streams_;
  std::optional<Stream> last_recorded_;
};

}  // namespace spmul::python
