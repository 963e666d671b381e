// What a matrix works out on first use, and keeps.
#pragma once

#include <atomic>
#include <mutex>

#include "api/general/engine.hpp"
#include "core/general/fork_safe_mutex.hpp"

namespace spmul::api {

/// A form is complete before anybody can see it, and never changes, so streams need no ordering among themselves, and
/// readers no lock. The list grows by one atomic store, so that a fork can come at any moment.
class Forms {
 public:
  struct Key {
    enum class Kind : std::uint8_t { transpose, analysis, values, packed } kind;
    bool transposed = false;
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

  Forms() = default;
  ~Forms();
  Forms(const Forms&) = delete;
  Forms& operator=(const Forms&) = delete;

  /// The form for `key`. If there is none yet, fill(form) makes it, and must not ask this list for another.
  template <class Fill>
  const Form& get(const Engine& engine, const Key& key, Fill fill) {
    if (const Form* found = find(key)) return *found;
    const std::scoped_lock lock(mutex_);
    if (const Form* found = find(key)) return *found;
    engine.backend.require_can_wait(engine.context.queue,
                                    "the first use of a sparse matrix in each direction and type");
    auto form = std::make_unique<Form>(Form{.key = key});
    fill(*form);
    return add(engine, std::move(form));
  }

  [[nodiscard]] const Form* find(const Key& key) const;
  [[nodiscard]] std::size_t bytes() const;

 private:
  const Form& add(const Engine& engine, std::unique_ptr<Form> form);

  general::ForkSafeMutex mutex_;  ///< So that threads do not each make the same form.
  std::atomic<const Form*> newest_ = nullptr;
};

}  // namespace spmul::api
