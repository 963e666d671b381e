// Binds the products of general sparse matrices. Dense operands have one or two axes.
#include "module.hpp"
#include "slices.hpp"
#include "sparse.hpp"

namespace spmul::python {
namespace {

/// An argument that is sparse or dense.
struct Argument {
  const Sparse* sparse = nullptr;
  Array dense;

  Argument(nb::handle object, const char* name) {
    if (nb::isinstance<Sparse>(object)) {
      sparse = nb::inst_ptr<Sparse>(object);
    } else {
      dense = Array::input(object, name);
    }
  }

  [[nodiscard]] const Axes& shape() const { return sparse != nullptr ? sparse->shape : dense.shape; }
  [[nodiscard]] Type type() const { return sparse != nullptr ? sparse->type : dense.type; }
  [[nodiscard]] Owner owner() const { return sparse != nullptr ? sparse->owner : Owner(dense); }

  [[nodiscard]] Operand operand(bool is_vector_a_column) const {
    if (sparse != nullptr) return sparse->matrix;
    return is_vector_a_column && dense.ndim() == 1 ? dense.matrix().transposed() : dense.matrix();
  }
};

bool is_inexact(Type type) { return type > Type::uint64; }

/// It runs on the stream of its first sparse factor, whose library also gives the scratch.
class SparseProduct {
 public:
  SparseProduct(nb::handle a, nb::handle b) : a_(a, "a"), b_(b, "b"), owner_((a_.sparse != nullptr ? a_ : b_).owner()) {
    const Axes &left = a_.shape(), &right = b_.shape();
    if (left.size() < 1 || left.size() > 2 || right.size() < 1 || right.size() > 2) {
      fail(Status::argument, "a is ", left, " and b is ", right, "; expected vectors or matrices");
    }
    if (left[-1] != right[0]) {
      fail(Status::argument, "a is ", left, " and b is ", right, "; expected b to have ", left[-1], " rows");
    }
    if (left.size() == 2) shape_.push_back(left[0]);
    if (right.size() == 2) shape_.push_back(right[1]);
    options_.stream = owner_.stream();
  }

  /// The tuple is spmul._general.batches.NativeOptions.
  void set_options(const nb::tuple& given) {
    options_.alpha = to_scalar(given[0]);
    options_.beta = to_scalar(given[1]);
    options_.scratch_bytes = nb::cast<std::size_t>(given[3]);
    options_.compute_type = static_cast<Type>(nb::cast<int>(given[4]));
    options_.semiring = static_cast<Semiring>(nb::cast<int>(given[5]));
    if (!given[6].is_none()) options_.mask = nb::cast<const Sparse&>(given[6]).matrix;
    options_.one_off = nb::cast<bool>(given[7]);
    if (given[2].is_none()) return;
    c_.emplace(given[2], "c");
    if (c_->sparse == nullptr) c_->dense.broadcast_to(shape_);
    options_.c = c_->operand(is_column());
  }

  /// For a product with a dense factor. With a tensor, an integer leaves the other's floating type alone, as in
  /// PyTorch. None leaves the rarer cases of that to Python.
  nb::object multiply_plainly(nb::handle out) {
    const Array& dense = (a_.sparse != nullptr ? b_ : a_).dense;
    const Type left = a_.type(), right = b_.type();
    Type type = left;
    if (left != right) {
      type = promote_types(left, right);
      if (!dense.library->is_plain_numpy && is_inexact(left) != is_inexact(right)) {
        if (dense.library->exchange == nullptr || !out.is_none()) return nb::none();
        type = options_.compute_type = is_inexact(left) ? left : right;
      }
    }
    return write_to(out.is_none() ? dense.empty_beside(shape_, type, "out") : Array::output(out, "out"));
  }

  /// Writes the product's elements at the entries of `pattern`.
  void sample(const Sparse& pattern, const Array& values) {
    owner_ = pattern.owner;
    Stream stream = owner_.stream();
    run(Owner(values),
        [&](const Operand& a, const Operand& b) { sddmm(pattern.matrix, a, b, values.matrix(), stream); });
  }

  nb::object write_to(const Array& out) const {
    const Dense result = as_result(out);
    run(Owner(out), [&](const Operand& a, const Operand& b) { multiply(a, b, result, options_); });
    return out.object;
  }

  [[nodiscard]] std::string explain_for(const Array& out) const {
    return explain(a_.operand(false), b_.operand(true), as_result(out), options_);
  }

  Sparse to_sparse(Type type) {
    options_.result_type = type;
    std::optional<SparseMatrix> result;
    run(owner_, [&](const Operand& a, const Operand& b) { result = multiply_to_sparse(a, b, options_); });
    return {owner_, *std::move(result)};
  }

 private:
  [[nodiscard]] bool is_column() const { return b_.shape().size() == 1; }

  [[nodiscard]] Dense as_result(const Array& out) const {
    if (out.shape != shape_) fail(Status::argument, "out is ", out.shape, "; expected ", shape_);
    return is_column() ? out.matrix().transposed() : out.matrix();
  }

  template <class Call>
  void run(const Owner& of_result, Call call) const {
    const std::array others{a_.owner(), b_.owner(), c_ ? c_->owner() : owner_, of_result};
    for (const Owner& other : others) owner_.wait_for(other);
    const Operand a = a_.operand(false), b = b_.operand(true);
    unlocked([&] { call(a, b); });
    for (const Owner& other : others) other.wait_for(owner_);
  }

  Argument a_, b_;
  std::optional<Argument> c_;
  Owner owner_;
  Axes shape_;
  GeneralOptions options_;
};

/// The common call, which can take only microseconds. None leaves any other to Python.
nb::object multiply_plainly(nb::handle a, nb::handle b, nb::handle out) {
  const nb::handle dense = nb::isinstance<Sparse>(a) ? b : a;
  if (nb::isinstance<Sparse>(dense) || Library::of(dense) == nullptr) return nb::none();
  return SparseProduct(a, b).multiply_plainly(out);
}

void multiply_into(nb::handle a, nb::handle b, const nb::tuple& options, nb::handle out) {
  SparseProduct product(a, b);
  product.set_options(options);
  try {
    product.write_to(Array::output(out, "out"));
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (message.starts_with("d ")) fail(error.status(), "out", message.substr(1));  // The C interface's name for it.
    throw;
  }
}

Sparse multiply_into_sparse(nb::handle a, nb::handle b, const nb::tuple& options, int type) {
  SparseProduct product(a, b);
  product.set_options(options);
  return product.to_sparse(static_cast<Type>(type));
}

nb::str explain_into(nb::handle a, nb::handle b, const nb::tuple& options, nb::handle out) {
  SparseProduct product(a, b);
  product.set_options(options);
  return nb::str(product.explain_for(Array::output(out, "out")).c_str());
}

void sample_into(const Sparse& pattern, nb::handle a, nb::handle b, nb::handle values) {
  SparseProduct(a, b).sample(pattern, Array::output(values, "the values"));
}

/// Another library's matrix times a vector or a matrix of its type, or that times the matrix. None leaves any other
/// product to Python.
nb::object multiply_foreign(int layout, nb::handle shape, nb::handle rows, nb::handle cols, nb::handle values,
                            nb::handle factor, bool is_left) {
  const Array row = Array::input(rows, "the row indices"), col = Array::input(cols, "the column indices");
  const Array value = Array::input(values, "the values"), dense = Array::input(factor, is_left ? "b" : "a");
  const Axes sizes(shape);
  const auto is_vector = [](const Array& array, std::int64_t length) {
    return array.ndim() == 1 && array.shape[0] == length && (length <= 1 || array.strides[0] == 1);
  };
  const std::int64_t entries = value.ndim() == 1 ? value.shape[0] : 0;
  if (!is_vector(value, entries) || !is_vector(row, layout == SPMUL_CSR ? sizes[0] + 1 : entries) ||
      !is_vector(col, layout == SPMUL_CSC ? sizes[1] + 1 : entries) || row.type != col.type) {
    return nb::none();
  }
  SparseArrays arrays = arrays_of(layout, sizes, row, col, value);
  if (!is_left) {
    arrays.layout = layout == SPMUL_CSR ? Layout::csc : layout == SPMUL_CSC ? Layout::csr : Layout::coo;
    std::swap(arrays.rows, arrays.cols);
    std::swap(arrays.row_indices, arrays.col_indices);
  }
  const bool is_on_host = value.device.kind == SPMUL_CPU && dense.device.kind == SPMUL_CPU;
  if (!is_on_host || dense.type != value.type || dense.ndim() < 1 || dense.ndim() > 2) return nb::none();
  const int inner = is_left ? 0 : -1;
  if (dense.shape[inner] != arrays.cols) return nb::none();
  Axes result_shape = dense.shape;
  result_shape[inner] = arrays.rows;
  const Array out = dense.empty_beside(result_shape, dense.type, "out");
  const auto by_columns = [&](const Array& array) {
    return is_left && array.ndim() == 2 ? array.matrix() : array.matrix().transposed();
  };
  const Dense b = by_columns(dense), d = by_columns(out);
  unlocked([&] { multiply_arrays(arrays, b, d); });
  return out.object;
}

/// For an output that Python fills.
void check_output(nb::handle object) {
  const Array out = Array::output(object, "out");
  if (!out.is_empty()) require_distinct_elements(out);
}

}  // namespace

void bind_sparse_products(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("multiply_plainly", multiply_plainly, any, any, any);
  module.def("multiply_into", multiply_into, any, any, nb::arg(), any);
  module.def("multiply_into_sparse", multiply_into_sparse, any, any, nb::arg(), nb::arg());
  module.def("sample_into", sample_into);
  module.def("multiply_foreign", multiply_foreign);
  module.def("explain_into", explain_into, any, any, nb::arg(), any);
  module.def("check_output", check_output);
  module.def("promote_types",
             [](int a, int b) { return static_cast<int>(promote_types(static_cast<Type>(a), static_cast<Type>(b))); });
  module.def("promote_with_scalar", [](spmul_type type, spmul_type scalar_type) {
    spmul_type promoted = 0;
    detail::check(spmul_promote_with_scalar(type, scalar_type, &promoted));
    return promoted;
  });
}

}  // namespace spmul::python
