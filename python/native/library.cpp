#include "library.hpp"

#include <forward_list>

namespace spmul::python {
namespace {

const dlpack::ExchangeApi* exchange_api(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::exchange_capsule) == 0) return nullptr;
  const auto* api = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::exchange_capsule));
  return api->major == 1 && api->borrow != nullptr ? api : nullptr;
}

}  // namespace

const Library* Library::of(nb::handle object) {
  // The interpreter's lock guards the list. Its references are never dropped, so no other class can take an address.
  static std::forward_list<std::pair<nb::handle, Library>> known;
  const nb::handle type = object.type();
  for (const auto& [known_type, library] : known) {
    if (known_type.is(type)) return &library;
  }
  nb::object adapter = nb::module_::import_("spmul._core.arrays").attr("find_library")(object);
  if (adapter.is_none()) return nullptr;
  const dlpack::ExchangeApi* exchange = exchange_api(adapter.attr("exchange_api")(type));
  nb::object empty_beside = adapter.attr("empty_beside");
  const bool is_plain_numpy = type.is(nb::module_::import_("numpy").attr("ndarray"));
  const Library library{adapter.release(), empty_beside.release(), exchange, is_plain_numpy};
  return &known.emplace_front(type.inc_ref(), library).second;
}

Stream Library::stream(Device device) const {
  if (device.kind == SPMUL_CPU) return nullptr;
  if (exchange == nullptr) return PyLong_AsVoidPtr(adapter.attr("stream")(device.index).ptr());
  Stream current = nullptr;
  if (exchange->current_stream(dlpack::cuda, device.index, &current) != 0) throw nb::python_error();
  return current;
}

}  // namespace spmul::python
