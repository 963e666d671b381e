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
  nb::object adapter = in_python([&] { return imported("spmul._core.arrays", "find_library")(object); });
  if (adapter.is_none()) return nullptr;
  Library library;
  library.adapter = adapter.release();
  library.empty_beside = nb::getattr(library.adapter, "empty_beside").release();
  library.exchange = exchange_api(library.call("exchange_api", type));
  library.is_plain_numpy = type.is(imported("numpy", "ndarray"));
  if (library.exchange != nullptr) library.is_grad_enabled = imported("torch", "is_grad_enabled").release();
  return &known.emplace_front(type.inc_ref(), library).second;
}

nb::object to_python(Type type) {
  // Not set by its initialiser, whose guard another thread could wait for while it holds the interpreter's lock.
  static nb::handle type_class;
  if (!type_class.is_valid()) type_class = imported("spmul._core.arrays", "Type").release();
  return in_python([&] { return type_class(static_cast<int>(type)); });
}

nb::object Library::empty(const Axes& shape, Type type, Device device) const {
  return call("empty", shape.to_tuple(), to_python(type), gpu_index(device));
}

Stream Library::stream(Device device) const {
  if (device.kind == SPMUL_CPU) return nullptr;
  if (exchange == nullptr) return PyLong_AsVoidPtr(call("stream", device.index).ptr());
  Stream current = nullptr;
  if (exchange->current_stream(dlpack::cuda, device.index, &current) != 0) throw nb::python_error();
  return current;
}

}  // namespace spmul::python
