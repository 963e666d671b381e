// GPU memory: where it comes from, when it may go back, and copies that are ordered on the context's stream.
#pragma once

#include <vector>

#include "core/general/backend.hpp"

namespace spmul::general::device {

/// A pool for each GPU, so that the application's own default pool keeps its settings.
Allocator pool_allocator();

std::unique_ptr<PendingWork> track_work();

void wait(Queue queue);

void fill_bytes(const Context& context, void* data, int byte, std::size_t bytes);

/// Either side may be on the host.
void copy_bytes(const Context& context, void* to, const void* from, std::size_t bytes);

/// Waits for the stream.
template <class T>
std::vector<T> read_back(const Context& context, const T* data, std::size_t count) {
  std::vector<T> values(count);
  copy_bytes(context, values.data(), data, count * sizeof(T));
  wait(context.queue);
  return values;
}

template <class T>
T read_back(const Context& context, const T* data) {
  return read_back(context, data, 1).front();
}

/// A Buffer that knows its element type.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Context& context, std::int64_t count) : buffer_(context, count, sizeof(T)) {}

  [[nodiscard]] T* data() const { return buffer_.data<T>(); }

 private:
  Buffer buffer_;
};

}  // namespace spmul::general::device
