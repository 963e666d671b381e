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

/// Python has made it a complex number, a float, or an integer that fits 64 bits.
Scalar to_scalar(nb::handle number) {
  if (PyComplex_Check(number.ptr()) != 0) {
    return std::complex(PyComplex_RealAsDouble(number.ptr()), PyComplex_ImagAsDouble(number.ptr()));
  }
  if (PyFloat_Check(number.ptr()) != 0) return nb::cast<double>(number);
  std::int64_t integer = 0;
  return nb::try_cast(number, integer) ? Scalar(integer) : Scalar(nb::cast<std::uint64_t>(number));
}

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

  void set_options(nb::handle alpha, nb::handle beta, nb::handle c, std::size_t scratch_bytes, int sum_type) {
    options_.alpha = to_scalar(alpha);
    options_.beta = to_scalar(beta);
    options_.scratch_bytes = scratch_bytes;
    options_.compute_type = static_cast<Type>(sum_type);
    if (c.is_none()) return;
    c_.emplace(c, "c");
    if (c_->sparse == nullptr) c_->dense.broadcast_to(shape_);
    options_.c = c_->operand(is_column());
  }

  /// For a product with a dense factor.
  [[nodiscard]] Array new_result() const {
    return (a_.sparse != nullptr ? b_ : a_).dense.empty_beside(shape_, promote_types(a_.type(), b_.type()), "out");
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
  const SparseProduct product(a, b);
  return product.write_to(out.is_none() ? product.new_result() : Array::output(out, "out"));
}

void multiply_into(nb::handle a, nb::handle b, nb::handle alpha, nb::handle beta, nb::handle c,
                   std::size_t scratch_bytes, int sum_type, nb::handle out) {
  SparseProduct product(a, b);
  product.set_options(alpha, beta, c, scratch_bytes, sum_type);
  try {
    product.write_to(Array::output(out, "out"));
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (message.starts_with("d ")) fail(error.status(), "out", message.substr(1));  // The C interface's name for it.
    throw;
  }
}

Sparse multiply_into_sparse(nb::handle a, nb::handle b, nb::handle alpha, nb::handle beta, nb::handle c,
                            std::size_t scratch_bytes, int sum_type, int type) {
  SparseProduct product(a, b);
  product.set_options(alpha, beta, c, scratch_bytes, sum_type);
  return product.to_sparse(static_cast<Type>(type));
}

nb::str explain_into(nb::handle a, nb::handle b, nb::handle out) {
  return nb::str(SparseProduct(a, b).explain_for(Array::output(out, "out")).c_str());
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
  module.def("multiply_into", multiply_into, any, any, any, any, any, nb::arg(), nb::arg(), any);
  module.def("multiply_into_sparse", multiply_into_sparse, any, any, any, any, any, nb::arg(), nb::arg(), nb::arg());
  module.def("explain_into", explain_into, any, any, any);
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
