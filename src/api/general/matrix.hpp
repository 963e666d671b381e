// What an spmul_sparse is.
#pragma once

#include <atomic>

#include "core/general/backend.hpp"
#include "core/general/fork_safe_mutex.hpp"

namespace spmul::api {

/// A back end with the place where it runs.
struct Engine {
  const general::Backend& backend;
  general::Context context;

  /// `offered` may be empty.
  static Engine on(Queue queue, const Allocator& offered);

  void cast(const View& from, const View& to, bool conjugate) const;
};

/// The entries that all views of a matrix share, and the forms derived from them. A form is complete before anybody
/// can see it, and never changes, so streams need no ordering among themselves, and readers no lock.
class Storage {
 public:
  /// Waits for the work that fills `matrix`.
  Storage(const Engine& engine, general::OwnedCsr matrix);

  [[nodiscard]] const general::Csr& stored() const { return stored_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Engine engine(Stream stream) const { return Engine::on({device_, stream}, allocator_); }
  [[nodiscard]] std::size_t bytes() const;

  general::Csr form(Stream stream, bool transposed, Type type, bool conjugated);
  const general::Analysis* analysis(Stream stream, bool transposed);

  /// Keeps the memory alive for all that is on the stream now.
  void note_use(Stream stream);

 private:
  /// What a form is: the matrix by rows, its values in another type, or its analysis.
  struct Key {
    enum class Kind : std::uint8_t { matrix, values, analysis } kind;
    bool transposed;
    Type type{};
    bool conjugated = false;

    bool operator==(const Key&) const = default;
  };

  struct Form {
    Key key;
    std::optional<general::OwnedCsr> matrix;
    general::Buffer values;
    std::unique_ptr<general::Analysis> analysis;
    const Form* older = nullptr;
  };

  /// A list that grows by one atomic store, so that a fork can come at any moment.
  struct Forms {
    std::atomic<const Form*> newest = nullptr;

    [[nodiscard]] const Form* find(const Key& key) const;
    const Form& add(std::unique_ptr<Form> form);
    ~Forms();
  };

  /// The form for `key`. If there is none yet, fill(engine, form) makes it.
  template <class Fill>
  const Form& derived(Stream stream, const Key& key, Fill fill);

  general::Csr side(Stream stream, bool transposed);

  general::Csr stored_;
  Device device_;
  Allocator allocator_;
  general::ForkSafeMutex mutex_;  ///< So that threads do not each make the same form.
  Forms forms_;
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

  /// This view by rows, with values of `value_type`.
  [[nodiscard]] spmul::general::Csr by_rows(spmul::Stream stream, spmul::Type value_type) const {
    return storage->form(stream, transposed, value_type, conjugated && spmul::is_complex(type()));
  }

  /// Writes it to a dense matrix of its shape, in a type of no lower a kind.
  void write(const spmul::View& dense, spmul::Stream stream) const;
};
