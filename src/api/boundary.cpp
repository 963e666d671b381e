#include "api/boundary.hpp"

#include <array>
#include <cstdio>
#include <new>
#include <span>

#include "core/log.hpp"

namespace spmul::api {
namespace {

/// Not a std::string: running out of memory must be reportable too.
thread_local std::array<char, 1024> last_error{};

spmul_status report(const char* function, Status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  try {
    logging::write(LogLevel::error, function, ": ", message);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the status matters more than its echo in the log.
  }
  return static_cast<spmul_status>(status);
}

}  // namespace

spmul_status report_current_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(function, error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(function, Status::memory, "out of host memory");
  } catch (const std::exception& error) {
    return report(function, Status::internal, error.what());
  } catch (...) {
    return report(function, Status::internal, "an unknown exception");
  }
}

void check_struct_size(const void* options, std::size_t given, std::size_t first, std::size_t known, const char* name) {
  constexpr std::size_t largest_plausible = 4096;  // Anything larger was never set, and must not be read.
  require(given == first || (given >= known && given <= largest_plausible), name, ".struct_size is ", given,
          "; expected ", known);
  if (given <= known) return;
  const std::span later_fields(static_cast<const char*>(options) + known, given - known);
  require(std::ranges::all_of(later_fields, [](char byte) { return byte == 0; }), name,
          " sets fields from a later release of spmul than this one");
}

}  // namespace spmul::api

const char* spmul_last_error(void) { return spmul::api::last_error.data(); }
