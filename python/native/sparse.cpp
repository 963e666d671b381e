// Binds the calls that make, add and convert a general sparse matrix.
#include "sparse.hpp"

#include <unordered_map>

#include "module.hpp"

namespace spmul::python {
namespace {

/// The arrays behind the blocks that the library holds. The interpreter's lock guards it.
std::unordered_map<void*, nb::handle>& lent_blocks() {
  static auto* const blocks = new std::unordered_map<void*, nb::handle>;  // Matrices may outlive static destructors.
  return *blocks;
}

/// The array library allocates for its current stream, which is the stream of every call.
void* lend_block(std::size_t bytes, std::int32_t device, Stream /*stream*/, void* library) noexcept {
  const Locked locked;
  try {
    const auto size = static_cast<std::int64_t>(bytes);
    const nb::object array = static_cast<const Library*>(library)->empty({&size, 1}, Type::uint8, gpu(device));
    void* data = Array::input(array, "a block").data;
    lent_blocks().emplace(data, array).first->second.inc_ref();
    return data;
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    return nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

void take_block_back(void* data, std::size_t /*bytes*/, std::int32_t /*device*/, Stream /*stream*/,
                     void* /*library*/) noexcept {
  const Locked locked;
  if (const auto block = lent_blocks().extract(data)) in_python([&] { block.mapped().dec_ref(); });
}

template <class Source>
Sparse make(const Owner& owner, const Source& source) {
  const SparseOptions options = owner.options();
  return {owner, unlocked([&] { return SparseMatrix(source, options); })};
}

Sparse from_arrays(int layout, nb::handle shape, nb::handle rows, nb::handle cols, nb::handle values) {
  const Array row = Array::input(rows, "the row indices"), col = Array::input(cols, "the column indices");
  const Array value = Array::input(values, "the values");
  return make(Owner(value), arrays_of(layout, Axes(shape), row, col, value));
}

Sparse from_dense(nb::handle object) {
  const Array dense = Array::input(object, "m");
  if (dense.ndim() != 2) fail(Status::argument, "m is ", dense.shape, "; expected a matrix");
  return make(Owner(dense), dense.matrix());
}

nb::tuple to_arrays(const Sparse& sparse, int layout, int value_type, bool prefers_wide) {
  const SparseMatrix& matrix = sparse.matrix;
  const std::int64_t entries = matrix.entries();
  const Type index_type = prefers_wide || entries > INT32_MAX ? Type::int64 : Type::int32;
  const auto vector = [&](std::int64_t size, Type type) {
    return Array::input(sparse.owner.empty({&size, 1}, type), "an array of the result");
  };
  const Array rows = vector(layout == SPMUL_CSR ? sparse.shape[0] + 1 : entries, index_type);
  const Array cols = vector(layout == SPMUL_CSC ? sparse.shape[1] + 1 : entries, index_type);
  const Array values = vector(entries, static_cast<Type>(value_type));
  const SparseArrays arrays = arrays_of(layout, sparse.shape, rows, cols, values);
  unlocked([&, stream = sparse.owner.stream()] { matrix.export_to(arrays, stream); });
  return nb::make_tuple(rows.object, cols.object, values.object);
}

nb::object get_values(const Sparse& sparse) {
  const std::int64_t entries = sparse.matrix.entries();
  const Array values = Array::input(sparse.owner.empty({&entries, 1}, sparse.type), "the result");
  unlocked([&, stream = sparse.owner.stream()] { sparse.matrix.get_values(values.matrix(), stream); });
  return values.object;
}

nb::object to_dense(const Sparse& sparse) {
  const SparseMatrix& matrix = sparse.matrix;
  const Array dense = Array::input(sparse.owner.empty(sparse.shape, sparse.type), "the result");
  unlocked([&, stream = sparse.owner.stream()] { matrix.to_dense(dense.matrix(), stream); });
  return dense.object;
}

/// On a GPU, Python has checked that the values belong to the matrix's library.
Sparse with_values(const Sparse& sparse, nb::handle object) {
  const Array values = Array::input(object, "the values");
  Stream stream = values.stream();
  return {.owner = Owner(values),
          .matrix = unlocked([&] { return sparse.matrix.with_values(values.matrix(), stream); }),
          .lent = values.object};
}

/// alpha * a + beta * b, where b may be None.
Sparse add_matrices(const Sparse& a, nb::handle alpha, const Sparse* b, nb::handle beta, int type) {
  const AddOptions options{to_scalar(alpha), to_scalar(beta), static_cast<Type>(type), a.owner.stream()};
  if (b != nullptr) a.owner.wait_for(b->owner);
  return {a.owner,
          unlocked([&] { return b != nullptr ? add(a.matrix, b->matrix, options) : scale(a.matrix, options); })};
}

}  // namespace

SparseArrays arrays_of(int layout, const Axes& shape, const Array& rows, const Array& cols, const Array& values) {
  const auto memory = [&](const Array& vector) {
    if (vector.device.kind != values.device.kind || vector.device.index != values.device.index) {
      fail(Status::device, vector.name, " and the values are on different devices");
    }
    const Dense row = vector.matrix();
    return spmul::Array{row.data, row.bytes};
  };
  return {.layout = static_cast<Layout>(layout),
          .type = values.type,
          .index_type = rows.type,
          .device = values.device,
          .rows = shape[0],
          .cols = shape[1],
          .entries = values.shape[0],
          .row_indices = memory(rows),
          .col_indices = memory(cols),
          .values = memory(values)};
}

Scalar to_scalar(nb::handle number) {
  if (PyComplex_Check(number.ptr()) != 0) {
    return std::complex(PyComplex_RealAsDouble(number.ptr()), PyComplex_ImagAsDouble(number.ptr()));
  }
  if (PyFloat_Check(number.ptr()) != 0) return nb::cast<double>(number);
  std::int64_t integer = 0;
  return nb::try_cast(number, integer) ? Scalar(integer) : Scalar(nb::cast<std::uint64_t>(number));
}

SparseOptions Owner::options() const {
  return {stream(), {lend_block, take_block_back, const_cast<Library*>(library)}};
}

void Owner::wait_for(const Owner& other) const {
  if (other.library->adapter.is(library->adapter) || device.kind != SPMUL_CUDA || other.device.kind != SPMUL_CUDA ||
      device.index != other.device.index) {
    return;
  }
  const Stream awaited = other.stream();
  if (awaited != stream()) library->call("wait_for", reinterpret_cast<std::uintptr_t>(awaited), device.index);
}

void bind_sparse(nb::module_& module) {
  nb::class_<Sparse>(module, "Sparse")
      .def_static("from_arrays", from_arrays)
      .def_static("from_dense", from_dense)
      .def_prop_ro("shape", [](const Sparse& sparse) { return sparse.shape.to_tuple(); })
      .def_prop_ro("type", [](const Sparse& sparse) { return static_cast<int>(sparse.type); })
      .def_prop_ro("library", [](const Sparse& sparse) { return sparse.owner.library->adapter; })
      .def_prop_ro("gpu", [](const Sparse& sparse) { return gpu_index(sparse.owner.device); })
      .def_prop_ro("entries", [](const Sparse& sparse) { return sparse.matrix.entries(); })
      .def_prop_ro("bytes", [](const Sparse& sparse) { return sparse.matrix.bytes(); })
      .def_prop_ro("is_by_rows", [](const Sparse& sparse) { return sparse.matrix.layout() == Layout::csr; })
      .def("view",
           [](const Sparse& sparse, int operation) {
             return Sparse{.owner = sparse.owner,
                           .matrix = sparse.matrix.view(static_cast<Operation>(operation)),
                           .lent = sparse.lent};
           })
      .def("values", get_values)
      .def("with_values", with_values)
      .def("add", add_matrices, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("to_arrays", to_arrays)
      .def("to_dense", to_dense);
}

}  // namespace spmul::python
