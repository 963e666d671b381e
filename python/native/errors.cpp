#include "errors.hpp"

#include "spmul/structured.hpp"

namespace spmul::python {
namespace {

const char* class_name(Status status) {
  switch (status) {
    case Status::argument: return "ArgumentError";
    case Status::type: return "DTypeError";
    case Status::device: return "DeviceError";
    case Status::memory: return "OutOfMemoryError";
    default: return "InternalError";
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PatternError& error) {
    const Position at = error.position();
    const nb::object type = error_class("PatternError");
    PyErr_SetObject(type.ptr(), in_python([&] { return type(error.what(), at.row, at.column, at.batch); }).ptr());
  } catch (const Error& error) {
    PyErr_SetString(error_class(class_name(error.status())).ptr(), error.what());
  }
}

}  // namespace

nb::object error_class(const char* name) { return imported("spmul._core.errors", name); }

void translate_errors() { nb::register_exception_translator(translate); }

}  // namespace spmul::python
