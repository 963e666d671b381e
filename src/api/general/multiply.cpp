// The C functions that multiply general sparse matrices, and their checks.
#include "api/boundary.hpp"
#include "api/general/checks.hpp"
#include "api/general/product.hpp"
#include "core/log.hpp"

using namespace spmul;
using namespace spmul::api;
using namespace spmul::general;

namespace {

constexpr std::size_t default_scratch_bytes = 256 << 20;

struct CheckedTerm {
  Term term;
  DenseOperand memory;  ///< A sparse term has only a name and a device here.

  [[nodiscard]] Shape shape() const { return {1, term.rows(), term.cols()}; }
};

CheckedTerm check_term(const spmul_operand* given, const char* name) {
  const auto [sparse, dense, operation] = required(given, name);
  require((sparse == nullptr) != (dense == nullptr), name, " must set exactly one of sparse and dense");
  check_operation(operation, name);
  if (sparse != nullptr) return {{sparse->with(operation)}, {footprint_of(*sparse, name)}};
  DenseOperand memory = require_general(check_input(dense, name));
  if ((operation & SPMUL_TRANSPOSE) != 0) memory.view = memory.view.transposed();
  return {{{}, memory.view, (operation & SPMUL_CONJUGATE) != 0 && is_complex(memory.view.type)}, memory};
}

struct CheckedScalar {
  Factor factor;
  Kind kind = Kind::boolean;  ///< 0 and 1 fit every type.
};

CheckedScalar check_scalar(const spmul_scalar& scalar, const char* name, Factor otherwise) {
  if (scalar.value == nullptr) return {otherwise};
  const Type type = check_general_type(scalar.type, name);
  alignas(double) std::array<std::byte, sizeof(Complex<double>)> aligned{};
  std::memcpy(aligned.data(), scalar.value, size_of(type));
  const auto [real, imag] = load_wide<Complex<double>>(aligned.data(), type, 0);
  Factor factor{0, real, imag};
  if (factor.is_zero()) return {};
  if (factor.is_one()) return {Factor::one()};
  if (kind_of(type) == Kind::integer) factor.integer = load_wide<std::uint64_t>(aligned.data(), type, 0);
  return {factor, kind_of(type)};
}

Type check_compute_type(spmul_type named, Type a, Type b) {
  if (named == 0) return promote(a, b);
  const Type type = check_general_type(named, "options.compute_type");
  if (kind_of(type) < std::max(kind_of(a), kind_of(b))) {
    fail(Status::type, "options.compute_type is ", type, ", but a has type ", a, " and b ", b,
         "; expected no lower a kind than theirs");
  }
  return type;
}

/// `out` is null for a sparse result.
GeneralProduct check_product(const spmul_operand* given_a, const spmul_operand* given_b,
                             const spmul_general_options& options, const DenseOperand* out) {
  const CheckedTerm a = check_term(given_a, "a"), b = check_term(given_b, "b");
  require(a.term.is_sparse() || b.term.is_sparse(), "a and b are both dense; expected at least one sparse factor");
  require_same_device(a.memory, b.memory);
  require(a.term.cols() == b.term.rows(), "a is ", a.shape(), " and b is ", b.shape(), "; expected b to have ",
          a.term.cols(), " rows");
  const Shape shape{1, a.term.rows(), b.term.cols()};
  if (out != nullptr) {
    require_same_device(a.memory, *out);
    require(shape_of(out->view) == shape, "d is ", shape_of(out->view), "; expected ", shape);
    require_disjoint(*out, a.memory);
    require_disjoint(*out, b.memory);
  }

  GeneralProduct product{a.term, b.term};
  product.compute_type = check_compute_type(options.compute_type, a.term.type(), b.term.type());
  product.scratch_bytes = options.scratch_bytes == 0 ? default_scratch_bytes : options.scratch_bytes;
  product.stream = options.stream;
  const CheckedScalar alpha = check_scalar(options.alpha, "options.alpha", Factor::one());
  const CheckedScalar beta = check_scalar(options.beta, "options.beta", {});
  product.alpha = alpha.factor;
  product.beta = beta.factor;
  product.scaling_type = promote_with_scalar(product.compute_type, alpha.kind);
  if (beta.factor.is_zero()) return product;

  if (options.c.sparse != nullptr || options.c.dense != nullptr) {
    const CheckedTerm c = check_term(&options.c, "c");
    require_same_device(a.memory, c.memory);
    require(c.shape() == shape, "c is ", c.shape(), "; expected ", shape);
    if (out != nullptr) require_same_or_disjoint(*out, c.memory);
    product.c = c.term;
  } else {
    require(out != nullptr, "options.beta is not 0, but there is no c");
    product.c = Term{{}, out->view};
  }
  product.scaling_type = promote(product.scaling_type, promote_with_scalar(product.c->type(), beta.kind));
  return product;
}

void log_product(const GeneralProduct& product) {
  if (!logging::is_enabled(LogLevel::info)) return;
  const auto describe = [](const Term& term) {
    return concat(term.is_sparse() ? "sparse " : "dense ", term.type(), " ", Shape{1, term.rows(), term.cols()});
  };
  logging::write(LogLevel::info, describe(product.a), " x ", describe(product.b), " in ", product.compute_type, " on ",
                 product.first_sparse().device());
}

}  // namespace

spmul_status spmul_general_multiply(const spmul_operand* a, const spmul_operand* b, const spmul_dense* d,
                                    const spmul_general_options* options) {
  return guarded(__func__, [&] {
    const DenseOperand out = require_general(check_output(d, "d"));
    const GeneralProduct product = check_product(a, b, read_options(options, spmul_general_options{}), &out);
    require_same_kind_cast(product.scaling_type, out.view.type, "d");
    log_product(product);
    multiply_into(product, out.view);
  });
}

spmul_status spmul_general_multiply_to_sparse(const spmul_operand* a, const spmul_operand* b,
                                              const spmul_general_options* options, spmul_sparse** d) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(d, "d");
    const auto read = read_options(options, spmul_general_options{});
    const GeneralProduct product = check_product(a, b, read, nullptr);
    const Type type = read.result_type == 0 ? product.scaling_type : check_general_type(read.result_type, "the result");
    require_same_kind_cast(product.scaling_type, type, "the result");
    log_product(product);
    made = new spmul_sparse(multiply_into_sparse(product, type));
  });
}
