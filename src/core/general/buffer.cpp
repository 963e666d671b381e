#include "core/general/buffer.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>

#include "core/error.hpp"

namespace spmul::general {
namespace {

constexpr std::size_t alignment = 256;
constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// The number after `key` in a file of Linux's, or its first word if `key` is empty.
std::size_t read_number(const char* path, const std::string& key, std::size_t otherwise) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::size_t number = 0;
  return file >> number ? number : otherwise;
}

std::size_t free_host_bytes() {
  const std::size_t kibibytes = read_number("/proc/meminfo", "MemAvailable:", unlimited >> 11);
  const std::size_t machine = (kibibytes + read_number("/proc/meminfo", "SwapFree:", 0)) << 10;
  const std::size_t limit = std::min(read_number("/sys/fs/cgroup/memory.max", "", unlimited),
                                     read_number("/sys/fs/cgroup/memory/memory.limit_in_bytes", "", unlimited));
  const std::size_t used = std::max(read_number("/sys/fs/cgroup/memory.stat", "anon", 0),
                                    read_number("/sys/fs/cgroup/memory/memory.stat", "total_rss", 0));
  return std::min(machine, limit - std::min(limit, used));
}

void* allocate_on_host(std::size_t bytes, int /*device*/, Stream /*stream*/, void* /*user_data*/) {
  return host_has_room(bytes) ? std::aligned_alloc(alignment, bytes) : nullptr;
}

void free_on_host(void* data, std::size_t /*bytes*/, int /*device*/, Stream /*stream*/, void* /*user_data*/) {
  std::free(data);
}

}  // namespace

Allocator host_allocator() { return {allocate_on_host, free_on_host, nullptr}; }

bool host_has_room(std::size_t bytes) {
  constexpr std::size_t worth_asking = 256 << 20;
  return bytes < worth_asking || bytes <= free_host_bytes();
}

Buffer::Buffer(const Context& context, std::int64_t count, std::size_t element_bytes) {
  const auto& [queue, allocator] = context;
  if (static_cast<std::size_t>(count) > unlimited / 2 / element_bytes) {
    fail(Status::memory, count, " elements of ", element_bytes, " bytes exceed any memory");
  }
  const std::size_t bytes = round_up(std::max<std::size_t>(count * element_bytes, 1), alignment);
  void* data = allocator.allocate(bytes, queue.device.index, queue.stream, allocator.user_data);
  if (data == nullptr) fail(Status::memory, "out of memory: could not get ", bytes, " bytes on ", queue.device);
  block_ = {data, Release{context, bytes}};
  require(is_aligned(data, alignment), "the allocator returned ", data, "; expected an address aligned to 256 bytes");
}

void Buffer::Release::operator()(void* data) const {
  const auto& [queue, allocator] = context;
  allocator.deallocate(data, bytes, queue.device.index, queue.stream, allocator.user_data);
}

}  // namespace spmul::general
