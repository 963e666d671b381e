#pragma once

#include "api/general/forms.hpp"

namespace spmul::api {

/// Where a matrix has entries, and all that follows from that alone. Matrices that differ in their values share it.
class Pattern {
 public:
  /// Takes the offsets and the columns. The caller must wait for the work that fills them.
  Pattern(const Engine& engine, general::OwnedCsr& matrix);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Allocator& allocator() const { return allocator_; }
  [[nodiscard]] Engine engine(Stream stream) const { return Engine::on({device_, stream}, allocator_); }
  [[nodiscard]] std::size_t bytes() const { return offsets_.bytes() + columns_.bytes() + forms_.bytes(); }

  /// It or its transpose by rows, with no values.
  general::Csr side(Stream stream, bool transposed);
  const general::Analysis* analysis(Stream stream, bool transposed);

  /// Takes values into the order of that side, from the order of the other.
  general::Permutation into_side(Stream stream, bool transposed);

  /// Keeps the memory alive for all that is on the stream now.
  void note_use(Stream stream);

 private:
  const general::OwnedCsr& transpose(Stream stream);

  general::Csr by_rows_;
  Device device_;
  Allocator allocator_;
  general::Buffer offsets_, columns_;
  Forms forms_;
  std::unique_ptr<general::PendingWork> pending_;  ///< Last, so that it waits before the memory goes.
};

}  // namespace spmul::api
