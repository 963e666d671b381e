// What an spmul_sparse is.
#pragma once

#include "api/general/known_products.hpp"

namespace spmul::api {

/// A matrix by rows for the length of a call. It holds its values if nothing else keeps them.
struct HeldCsr : general::Csr {
  general::Buffer scratch{};
};

/// A pattern with values, which all views of a matrix share. Values of its own never change, so the forms that are
/// derived from them are kept. The caller's values may change between calls, so nothing is kept of those.
class Storage {
 public:
  /// Waits for the work that fills `matrix`.
  Storage(const Engine& engine, general::OwnedCsr matrix);
  /// Owns values for one side of a pattern, and waits for the work that fills them.
  Storage(const Engine& engine, std::shared_ptr<Pattern> pattern, bool side, Type type, general::Buffer values);
  /// Reads the caller's values, for the pattern of `model` or of its transpose.
  Storage(Stream stream, const Storage& model, bool transposed, Type type, const void* values);

  [[nodiscard]] const general::Csr& stored() const { return stored_; }
  [[nodiscard]] bool owns_values() const { return values_.data() != nullptr; }
  [[nodiscard]] const std::shared_ptr<Pattern>& pattern() const { return pattern_; }
  /// The side of the pattern that is this matrix, or its transpose, by rows.
  [[nodiscard]] bool side(bool transposed) const { return side_ != transposed; }
  [[nodiscard]] Device device() const { return pattern_->device(); }
  [[nodiscard]] Engine engine(Stream stream) const { return pattern_->engine(stream); }
  [[nodiscard]] KnownProducts& known_products() const { return *known_products_; }
  [[nodiscard]] std::size_t bytes() const;

  HeldCsr form(Stream stream, bool transposed, Type type, bool conjugated);
  const general::Analysis* analysis(Stream stream, bool transposed) {
    return pattern_->analysis(stream, side(transposed));
  }
  /// For a matrix that owns its values, on a device that has such a form.
  const general::Analysis* packed(Stream stream, bool transposed, Type type);

  /// Keeps the memory alive for all that is on the stream now.
  void note_use(Stream stream);

 private:
  general::Buffer derive_values(const Engine& engine, bool transposed, Type type, bool conjugated);

  std::shared_ptr<Pattern> pattern_;
  bool side_ = false;
  general::Csr stored_;
  general::Buffer values_;
  Forms forms_;
  std::shared_ptr<KnownProducts> known_products_ = std::make_shared<KnownProducts>();
  std::unique_ptr<general::PendingWork> pending_;  ///< Last, so that it waits before the memory goes.
};

/// Calls note_use at the end of a scope, even if a later step of the call fails.
class UseScope {
 public:
  UseScope(Storage* storage, Stream stream) : storage_(storage), stream_(stream) {}
  ~UseScope() {
    if (storage_ != nullptr) storage_->note_use(stream_);
  }
  UseScope(const UseScope&) = delete;
  UseScope& operator=(const UseScope&) = delete;

 private:
  Storage* storage_;
  Stream stream_;
};

}  // namespace spmul::api

struct spmul_sparse {
  std::shared_ptr<spmul::api::Storage> storage;
  bool transposed = false, conjugated = false;

  [[nodiscard]] spmul::Type type() const { return storage->stored().type; }
  [[nodiscard]] std::int64_t rows() const { return transposed ? storage->stored().cols : storage->stored().rows; }
  [[nodiscard]] std::int64_t cols() const { return transposed ? storage->stored().rows : storage->stored().cols; }

  [[nodiscard]] spmul_sparse with(spmul_operation operation) const {
    return {storage, transposed != ((operation & SPMUL_TRANSPOSE) != 0),
            conjugated != ((operation & SPMUL_CONJUGATE) != 0)};
  }

  /// This view by rows, with no values.
  [[nodiscard]] spmul::general::Csr pattern_by_rows(spmul::Stream stream) const {
    return storage->pattern()->side(stream, storage->side(transposed));
  }

  /// This view by rows, with values of `value_type`.
  [[nodiscard]] spmul::api::HeldCsr by_rows(spmul::Stream stream, spmul::Type value_type) const {
    return storage->form(stream, transposed, value_type, conjugated && spmul::is_complex(type()));
  }

  /// Writes it to a dense matrix of its shape, in a type of no lower a kind. `background` goes where it has no entry.
  void write(const spmul::View& dense, spmul::Stream stream, spmul::general::Factor background = {}) const;
};
