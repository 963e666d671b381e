// The edge of the C ABI: exceptions stop here, and structs of other releases are read and written safely.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "cuda/backend.hpp"

namespace spmul::api {

/// Keeps the exception being handled as this thread's last error.
spmul_status report_current_exception(const char* function) noexcept;

/// The body of every C function.
template <class Body>
spmul_status guarded(const char* function, Body body) noexcept {
  try {
    const cuda::Range range(function);
    body();
    return SPMUL_SUCCESS;
  } catch (...) {
    return report_current_exception(function);
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is null");
  return *pointer;
}

/// Refuses a size that no release has had, and options of a later release that this one would ignore.
void check_struct_size(const void* options, std::size_t given, std::size_t first, std::size_t known, const char* name);

/// A null pointer gives the defaults, and so do the fields that a program was compiled without. `first_size` is the
/// struct's size in the first release that had it.
template <class Options>
Options read_options(const Options* options, Options defaults, std::size_t first_size = sizeof(Options)) {
  if (options == nullptr) return defaults;
  check_struct_size(options, options->struct_size, first_size, sizeof(Options), "options");
  std::memcpy(&defaults, options, std::min(options->struct_size, sizeof(Options)));
  return defaults;
}

/// Copies an options-like struct out to the caller, whose struct_size stays.
template <class Info>
void write_info(Info* destination, Info info) {
  info.struct_size = required(destination, "info").struct_size;
  require(info.struct_size >= sizeof(Info), "info.struct_size is ", info.struct_size, "; expected ", sizeof(Info));
  *destination = info;
}

/// Writes as much as fits, and always the terminator.
inline void write_text(const std::string& text, char* destination, std::size_t capacity) {
  require(destination != nullptr && capacity > 0, "the buffer for the text is null or has no capacity");
  destination[text.copy(destination, capacity - 1)] = '\0';
}

}  // namespace spmul::api
