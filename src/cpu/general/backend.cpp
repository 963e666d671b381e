#include "cpu/general/backend.hpp"

#include <sys/mman.h>

#include "cpu/general/operations.hpp"

namespace spmul::cpu {
namespace {

/// A large result is written once, so faulting in its 4 KiB pages can take longer than computing it.
void* allocate_with_huge_pages(std::size_t bytes, int device, Stream stream, void* user_data) {
  constexpr std::size_t huge_page = 2 << 20;
  void* data = general::host_allocator().allocate(bytes, device, stream, user_data);
  void* first = data;
  if (data != nullptr && std::align(huge_page, huge_page, first, bytes) != nullptr) {
    madvise(first, bytes / huge_page * huge_page, MADV_HUGEPAGE);  // Only advice, so failing does no harm.
  }
  return data;
}

}  // namespace

Allocator GeneralBackend::allocator(const Allocator& /*offered*/) const {
  Allocator host = general::host_allocator();
  host.allocate = allocate_with_huge_pages;
  return host;
}

const general::Backend& general_backend() {
  static const GeneralBackend backend;
  return backend;
}

}  // namespace spmul::cpu
