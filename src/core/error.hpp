// Failures inside the library are spmul::Error exceptions, which the C ABI turns into statuses.
#pragma once

#include <ostream>
#include <sstream>
#include <string>

#include "spmul/structured.hpp"

std::ostream& operator<<(std::ostream& out, spmul_device device);

namespace spmul {

std::ostream& operator<<(std::ostream& out, Type type);
std::ostream& operator<<(std::ostream& out, Pattern pattern);

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// A message names the argument, its value and what was expected.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(Status::argument, parts...);
}

}  // namespace spmul
