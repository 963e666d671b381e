// How failures reach Python: spmul::Error becomes the class of spmul._core.errors that matches its status.
#pragma once

#include <sstream>

#include "interpreter.hpp"
#include "spmul/base.hpp"

namespace spmul::python {

namespace nb = nanobind;

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

/// A class of spmul._core.errors.
nb::object error_class(const char* name);

void translate_errors();

}  // namespace spmul::python
