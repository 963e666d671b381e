// Memory that the library owns.
#pragma once

#include <memory>

#include "core/view.hpp"
#include "spmul/general.hpp"

namespace spmul::general {

/// Where an operation runs, and where its memory comes from. The allocator is never empty.
struct Context {
  Queue queue;
  Allocator allocator{};
};

/// Refuses a request that exceeds the free memory, which the kernel would grant and later answer by killing us.
Allocator host_allocator();

/// Whether `bytes` more can be filled without that fate.
bool host_has_room(std::size_t bytes);

/// An uninitialised block, aligned to 256 bytes. Even an empty one has an address.
class Buffer {
 public:
  Buffer() = default;
  /// Throws Status::memory with the size.
  Buffer(const Context& context, std::int64_t count, std::size_t element_bytes);

  template <class T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(block_.get());
  }
  [[nodiscard]] std::size_t bytes() const { return block_ ? block_.get_deleter().bytes : 0; }

  /// For a block that outlives its call, and so perhaps its stream. It must be idle when it is destroyed.
  void forget_stream() { block_.get_deleter().context.queue.stream = nullptr; }

 private:
  struct Release {
    Context context;
    std::size_t bytes;
    void operator()(void* data) const;
  };

  std::unique_ptr<void, Release> block_;
};

}  // namespace spmul::general
