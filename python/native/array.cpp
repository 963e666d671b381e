#include "array.hpp"

#include <sys/mman.h>

#include <memory>
#include <string_view>

namespace spmul::python {
namespace {

/// Type{} for a type that spmul does not have.
Type type_of(dlpack::DataType type) {
  const auto by_width = [&](Type of_8, Type of_16, Type of_32, Type of_64) {
    return type.bits == 8 ? of_8 : type.bits == 16 ? of_16 : type.bits == 32 ? of_32 : type.bits == 64 ? of_64 : Type{};
  };
  switch (type.lanes == 1 ? type.code : -1) {
    case dlpack::signed_integer: return by_width(Type::int8, Type::int16, Type::int32, Type::int64);
    case dlpack::unsigned_integer: return by_width(Type::uint8, Type::uint16, Type::uint32, Type::uint64);
    case dlpack::ieee_float: return by_width({}, Type::fp16, Type::fp32, Type::fp64);
    case dlpack::bfloat: return by_width({}, Type::bf16, {}, {});
    case dlpack::complex: return type.bits == 128 ? Type::complex128 : by_width({}, {}, {}, Type::complex64);
    case dlpack::boolean: return Type::boolean;
    case dlpack::float8_e4m3fn: return Type::fp8_e4m3;
    case dlpack::float8_e5m2: return Type::fp8_e5m2;
    default: return {};
  }
}

/// For a format of the buffer protocol. Byte-swapped and unaligned elements have a prefix, and so give Type{}.
Type type_of(std::string_view format, Py_ssize_t bytes) {
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format[0]) != std::string_view::npos;
  };
  const auto of_kind = [&](std::uint8_t code) { return type_of({code, static_cast<std::uint8_t>(8 * bytes), 1}); };
  if (is_one_of("efd")) return of_kind(dlpack::ieee_float);
  if (is_one_of("bhilq")) return of_kind(dlpack::signed_integer);
  if (is_one_of("BHILQ")) return of_kind(dlpack::unsigned_integer);
  if (format == "Zf" || format == "Zd") return of_kind(dlpack::complex);
  return format == "?" ? Type::boolean : Type{};
}

/// As `borrow`, for a plain NumPy array. Its memory stays in place for as long as the array is alive.
bool borrow_buffer(Array& array) {
  Py_buffer view{};
  if (PyObject_GetBuffer(array.object.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  array.data = static_cast<std::byte*>(view.buf);
  array.type = type_of(view.format, view.itemsize);
  array.shape = array.strides = {};
  if (array.type == Type{}) return false;
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.strides[axis] % view.itemsize != 0) return false;
    array.shape.push_back(view.shape[axis]);
    array.strides.push_back(view.strides[axis] / view.itemsize);
  }
  return true;
}

/// Reads an ordinary tensor in some tens of nanoseconds. For any other it gives false, and leaves the reason to Python.
bool borrow(Array& array) {
  if (array.library->is_plain_numpy) return borrow_buffer(array);
  const dlpack::ExchangeApi* exchange = array.library->exchange;
  if (exchange == nullptr) return false;
  dlpack::Tensor view{};
  if (exchange->borrow(array.object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool is_on_gpu = view.device_type == dlpack::cuda;
  const bool is_on_host = view.device_type == dlpack::cpu || view.device_type == dlpack::pinned_host;
  array.type = type_of(view.type);
  if (array.type == Type{} || !(is_on_gpu || is_on_host) || view.data == nullptr || view.strides == nullptr) {
    return false;
  }
  array.data = static_cast<std::byte*>(view.data) + view.byte_offset;
  array.device = is_on_gpu ? gpu(view.device_index) : host;
  array.shape = {view.shape, view.ndim};
  array.strides = {view.strides, view.ndim};
  return true;
}

/// Whether a tensor may mean more than its memory holds. DLPack has no field for any of these flags.
bool has_hidden_state(const Array& tensor) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  const auto is_true = [](nb::handle answer) { return answer.ptr() != Py_False; };
  const bool is_complex = tensor.type == Type::complex64 || tensor.type == Type::complex128;
  return (is_true(nb::getattr(tensor.object, requires_grad)) && is_true(tensor.library->is_grad_enabled())) ||
         is_true(tensor.object.attr(is_neg)()) || (is_complex && is_true(tensor.object.attr("is_conj")()));
}

bool is_aligned(const Array& array) { return reinterpret_cast<std::uintptr_t>(array.data) % size_of(array.type) == 0; }

void describe(Array& array) {
  const nb::object description = array.library->call("describe", array.object, array.name);
  array.data = static_cast<std::byte*>(PyLong_AsVoidPtr(nb::object(description[0]).ptr()));
  array.type = static_cast<Type>(nb::cast<int>(description[1]));
  array.device = description[2].is_none() ? host : gpu(nb::cast<int>(description[2]));
  array.shape = Axes(description[3]);
  array.strides = Axes(description[4]);
}

/// Faulting in a large result by small pages can take longer than computing it. NumPy asks for huge pages by itself,
/// and PyTorch does not.
void ask_for_huge_pages(const Array& array) {
  constexpr std::uintptr_t huge_page = 2 << 20;
  const auto [first, last] = array.extent();
  const std::uintptr_t skipped = -reinterpret_cast<std::uintptr_t>(first) % huge_page, bytes = last - first;
  if (array.library->exchange != nullptr && bytes >= 2 * huge_page)
    madvise(array.data + skipped, (bytes - skipped) / huge_page * huge_page, MADV_HUGEPAGE);
}

Array unread(nb::object object, const char* name) {
  Array array;
  array.name = name;
  array.library = Library::of(object);
  if (array.library == nullptr) {
    fail(Status::type, name, " is a ", Py_TYPE(object.ptr())->tp_name, "; expected a NumPy, PyTorch or CuPy array");
  }
  array.object = std::move(object);
  return array;
}

}  // namespace

std::pair<const std::byte*, const std::byte*> Strided::extent() const {
  if (is_empty()) return {data, data};
  std::int64_t below = 0, above = 1;
  for (int axis = 0; axis < ndim(); ++axis) (strides[axis] < 0 ? below : above) += strides[axis] * (shape[axis] - 1);
  return {data + below * size_of(type), data + above * size_of(type)};
}

Dense Strided::matrix() const {
  if (ndim() > 3) fail(Status::argument, name, " is ", shape, "; expected at most 3 dimensions");
  const auto size = [&](int axis) { return ndim() >= -axis ? shape[axis] : 1; };
  const auto stride = [&](int axis) { return ndim() >= -axis ? strides[axis] : 0; };
  const auto [first, last] = extent();
  const auto bytes = static_cast<std::size_t>(last - first);
  // The library takes a count of 0 batches for 1.
  const std::int64_t rows = size(-3) == 0 ? 0 : size(-2);
  return {data, bytes, type, device, rows, size(-1), stride(-2), stride(-1), size(-3), stride(-3)};
}

void Strided::insert_axis(int following) {
  shape.insert(following, 1);
  strides.insert(following, 0);
}

void Strided::swap_last_axes() {
  std::swap(shape[-1], shape[-2]);
  std::swap(strides[-1], strides[-2]);
}

void Strided::broadcast_to(const Axes& target) {
  Axes stretched;
  bool fits = ndim() <= target.size();
  for (int axis = -target.size(); axis < 0; ++axis) {
    const bool repeats = ndim() < -axis || shape[axis] == 1;
    fits = fits && (repeats || shape[axis] == target[axis]);
    stretched.push_back(repeats ? 0 : strides[axis]);
  }
  if (!fits) fail(Status::argument, name, " is ", shape, "; expected a shape that broadcasts to ", target);
  shape = target;
  strides = stretched;
}

Array Array::input(nb::handle object, const char* name) {
  Array array = unread(nb::borrow(object), name);
  if (borrow(array) && is_aligned(array) && (array.library->is_plain_numpy || !has_hidden_state(array))) return array;
  array.object = array.library->call("readable", object, name);
  describe(array);
  return array;
}

Array Array::output(nb::handle object, const char* name) {
  Array array = unread(nb::borrow(object), name);
  array.library->call("prepare_to_write", object, name);
  if (!borrow(array)) describe(array);
  return array;
}

Array Array::empty_beside(const Axes& new_shape, Type new_type, const char* new_name) const {
  const nb::object sizes = new_shape.to_tuple();
  Array array =
      unread(in_python([&] { return library->empty_beside(object, sizes, static_cast<int>(new_type)); }), new_name);
  if (!borrow(array)) describe(array);
  if (array.device.kind == SPMUL_CPU) ask_for_huge_pages(array);
  return array;
}

void Array::refresh() {
  if (library->exchange != nullptr && !borrow(*this)) describe(*this);
}

}  // namespace spmul::python
