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

struct CheckedInput {
  Input input;
  DenseOperand memory;  ///< A sparse input has only a name and a device here.

  [[nodiscard]] Shape shape() const { return {1, input.rows(), input.cols()}; }
};

CheckedInput check_matrix(const spmul_operand* given, const char* name) {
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

/// The type in which to sum factors of `type` for a result of `result`, so that no sum wraps that the result could
/// hold.
Type at_least_as_wide(Type type, Type result) {
  if (is_complex(result) && !is_complex(type)) result = result == Type::complex64 ? Type::fp32 : Type::fp64;
  const Type wider = promote(type, result);
  return kind_of(wider) <= kind_of(result) && is_same_kind_cast(wider, result) ? wider : type;
}

/// `out` is null for a sparse result.
GeneralProduct check_product(const spmul_operand* given_a, const spmul_operand* given_b,
                             const spmul_general_options& options, const DenseOperand* out) {
  const CheckedInput a = check_matrix(given_a, "a"), b = check_matrix(given_b, "b");
  require(a.input.is_sparse() || b.input.is_sparse(), "a and b are both dense; expected at least one sparse factor");
  require_same_device(a.memory, b.memory);
  require(a.input.cols() == b.input.rows(), "a is ", a.shape(), " and b is ", b.shape(), "; expected b to have ",
          a.input.cols(), " rows");
  const Shape shape{1, a.input.rows(), b.input.cols()};
  if (out != nullptr) {
    require_same_device(a.memory, *out);
    require(shape_of(out->view) == shape, "d is ", shape_of(out->view), "; expected ", shape);
    require_disjoint(*out, a.memory);
    require_disjoint(*out, b.memory);
  }

  GeneralProduct product{a.input, b.input};
  product.compute_type = check_compute_type(options.compute_type, a.input.type(), b.input.type());
  product.scratch_bytes = options.scratch_bytes == 0 ? default_scratch_bytes : options.scratch_bytes;
  product.stream = options.stream;
  const CheckedScalar alpha = check_scalar(options.alpha, "options.alpha", Factor::one());
  const CheckedScalar beta = check_scalar(options.beta, "options.beta", {});
  product.alpha = alpha.factor;
  product.beta = beta.factor;
  if (beta.factor.is_zero()) {
    product.c = std::nullopt;
  } else if (options.c.sparse != nullptr || options.c.dense != nullptr) {
    const CheckedInput c = check_matrix(&options.c, "c");
    require_same_device(a.memory, c.memory);
    require(c.shape() == shape, "c is ", c.shape(), "; expected ", shape);
    if (out != nullptr) require_same_or_disjoint(*out, c.memory);
    product.c = c.input;
  } else {
    require(out != nullptr, "options.beta is not 0, but there is no c");
    product.c = Input{{}, out->view};
  }

  const auto scaled = [&](Type sums) {
    const Type type = promote_with_scalar(sums, alpha.kind);
    return product.c ? promote(type, promote_with_scalar(product.c->type(), beta.kind)) : type;
  };
  const Type natural = scaled(product.compute_type);
  const bool names_type = out != nullptr || options.result_type != 0;
  product.result_type = out != nullptr ? out->view.type
                        : names_type   ? check_general_type(options.result_type, "the result")
                                       : natural;
  require_same_kind_cast(natural, product.result_type, out != nullptr ? "d" : "the result");
  if (options.compute_type == 0 && (names_type || product.compute_type != Type::boolean)) {
    product.compute_type = at_least_as_wide(product.compute_type, product.result_type);
  }
  product.scaling_type = scaled(product.compute_type);
  return product;
}

void log_product(const GeneralProduct& product) {
  if (!logging::is_enabled(LogLevel::info)) return;
  const auto describe = [](const Input& input) {
    return concat(input.is_sparse() ? "sparse " : "dense ", input.type(), " ", Shape{1, input.rows(), input.cols()});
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
    log_product(product);
    multiply_into(product, out.view);
  });
}

spmul_status spmul_general_explain(const spmul_operand* a, const spmul_operand* b, const spmul_dense* d,
                                   const spmul_general_options* options, char* text, size_t capacity) {
  return guarded(__func__, [&] {
    const DenseOperand out = require_general(check_output(d, "d"));
    const GeneralProduct product = check_product(a, b, read_options(options, spmul_general_options{}), &out);
    write_text(explain_product(product, out.view), text, capacity);
  });
}

spmul_status spmul_general_multiply_to_sparse(const spmul_operand* a, const spmul_operand* b,
                                              const spmul_general_options* options, spmul_sparse** d) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(d, "d");
    const GeneralProduct product = check_product(a, b, read_options(options, spmul_general_options{}), nullptr);
    log_product(product);
    made = new spmul_sparse(multiply_into_sparse(product));
  });
}
