// Failures travel as exceptions, and become a status and a line of the log at the edge of the C interface.
#pragma once

#include <cusparseLt.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "log.hpp"

namespace spmul::dropin {

struct Failure : std::runtime_error {
  Failure(cusparseStatus_t code, const std::string& message) : std::runtime_error(message), status(code) {}
  cusparseStatus_t status;
};

inline std::string text_of(const char* text) { return text; }
inline std::string text_of(std::int64_t number) { return std::to_string(number); }

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  ((text += text_of(parts)), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(cusparseStatus_t status, const Parts&... parts) {
  throw Failure(status, concat(parts...));
}

template <class... Parts>
void require(bool is_valid, const Parts&... parts) {
  if (!is_valid) fail(CUSPARSE_STATUS_INVALID_VALUE, parts...);
}

template <class... Parts>
void require_supported(bool is_supported, const Parts&... parts) {
  if (!is_supported) fail(CUSPARSE_STATUS_NOT_SUPPORTED, parts...);
}

template <class T>
T* required(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is null");
  return pointer;
}

/// The body of every C function.
template <class Body>
cusparseStatus_t guarded(const char* function, Body body) noexcept {
  log(Topic::api, function, "called");
  try {
    body();
    return CUSPARSE_STATUS_SUCCESS;
  } catch (const Failure& failure) {
    log(Topic::error, function, failure.what());
    return failure.status;
  } catch (const std::runtime_error& error) {
    log(Topic::error, function, error.what());
    return CUSPARSE_STATUS_EXECUTION_FAILED;
  } catch (const std::bad_alloc&) {
    log(Topic::error, function, "out of memory");
    return CUSPARSE_STATUS_ALLOC_FAILED;
  }
}

}  // namespace spmul::dropin
