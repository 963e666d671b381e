// The C functions that multiply general sparse matrices, and their checks.
#include "api/boundary.hpp"
#include "api/general/checks.hpp"
#include "api/general/import.hpp"
#include "api/general/product.hpp"
#include "core/log.hpp"

using namespace spmul;
using namespace spmul::api;
using namespace spmul::general;

namespace {

constexpr std::size_t default_scratch_bytes = 256 << 20;

Type check_compute_type(spmul_type named, Type a, Type b) {
  if (named == 0) return promote(a, b);
  const Type type = check_general_type(named, "options.compute_type");
  if (kind_of(type) < std::max(kind_of(a), kind_of(b))) {
    fail(Status::type, "options.compute_type is ", type, ", but a has type ", a, " and b ", b,
         "; expected no lower a kind than theirs");
  }
  return type;
}

spmul_general_options read_general_options(const spmul_general_options* options) {
  return read_options(options, spmul_general_options{}, offsetof(spmul_general_options, semiring));
}

/// Completes a product whose types are those of plain arithmetic so far.
void check_semiring(spmul_semiring semiring, bool has_dense_result, GeneralProduct& product) {
  require(semiring >= SPMUL_PLUS_TIMES && semiring <= SPMUL_MAX_TIMES, "options.semiring is ", semiring,
          "; expected one of spmul_semiring's values");
  if (semiring == SPMUL_PLUS_TIMES) return;
  require(product.alpha.is_one() && !product.c, "a minimum or maximum cannot be scaled; expected alpha 1 and beta 0");
  require(has_dense_result || (product.a.is_sparse() && product.b.is_sparse()),
          "a minimum or maximum with a dense factor needs a dense result, since a sparse one would drop its zeros");
  const Type sums = product.compute_type, result = product.result_type;
  if (is_complex(result)) fail(Status::type, "the result has type ", result, ", which has no minimum or maximum");
  if (kind_of(result) == Kind::real)
    product.compute_type = kind_of(sums) == Kind::real ? unrounded(sums) : Type::fp64;
  else
    product.compute_type = sums == Type::uint64 || result == Type::uint64 ? Type::uint64 : Type::int64;
  product.scaling_type = product.compute_type;
  product.algebra = Algebra::of(static_cast<Semiring>(semiring), result);
  if (product.compute_type == Type::uint64) product.algebra.lowest = 0;
}

void check_mask(const spmul_sparse* mask, GeneralProduct& product) {
  if (mask == nullptr) return;
  require(product.a.is_sparse() && product.b.is_sparse(),
          "a mask needs two sparse factors; sddmm takes two dense ones");
  require_same_device(footprint_of(product.a.sparse, "a"), footprint_of(*mask, "the mask"));
  const Shape shape{1, product.a.rows(), product.b.cols()};
  require(shape_of(*mask) == shape, "the mask is ", shape_of(*mask), "; expected ", shape);
  product.mask = *mask;
}

/// `out` is null for a sparse result.
GeneralProduct check_product(const spmul_operand* given_a, const spmul_operand* given_b,
                             const spmul_general_options& options, const DenseOperand* out) {
  const CheckedInput a = check_matrix(given_a, "a"), b = check_matrix(given_b, "b");
  require(a.input.is_sparse() || b.input.is_sparse(), "a and b are both dense; expected at least one sparse factor");
  const Shape shape = check_factors(a, b);
  if (out != nullptr) {
    require_same_device(a.memory, *out);
    require_shape(*out, shape);
    require_disjoint(*out, a);
    require_disjoint(*out, b);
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
    if (out != nullptr && !c.input.is_sparse()) require_same_or_disjoint(*out, c.memory);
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
  require(options.one_off == 0 || options.one_off == 1, "options.one_off is ", options.one_off, "; expected 0 or 1");
  product.is_one_off = options.one_off == 1;
  check_semiring(options.semiring, out != nullptr, product);
  check_mask(options.mask, product);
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
    const GeneralProduct product = check_product(a, b, read_general_options(options), &out);
    log_product(product);
    multiply_into(product, out.view);
  });
}

spmul_status spmul_general_explain(const spmul_operand* a, const spmul_operand* b, const spmul_dense* d,
                                   const spmul_general_options* options, char* text, size_t capacity) {
  return guarded(__func__, [&] {
    const DenseOperand out = require_general(check_output(d, "d"));
    const GeneralProduct product = check_product(a, b, read_general_options(options), &out);
    write_text(explain_product(product, out.view), text, capacity);
  });
}

spmul_status spmul_general_multiply_to_sparse(const spmul_operand* a, const spmul_operand* b,
                                              const spmul_general_options* options, spmul_sparse** d) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(d, "d");
    const GeneralProduct product = check_product(a, b, read_general_options(options), nullptr);
    log_product(product);
    made = new spmul_sparse(multiply_into_sparse(product));
  });
}

spmul_status spmul_general_multiply_arrays(const spmul_sparse_arrays* a, const spmul_dense* b, const spmul_dense* d,
                                           const spmul_sparse_options* options) {
  return guarded(__func__, [&] {
    const ArraysOperand source = check_arrays(a);
    const DenseOperand in = require_general(check_input(b, "b")), out = require_general(check_output(d, "d"));
    const Shape shape{1, a->rows, in.view.cols};
    require(a->cols == in.view.rows, "a is ", Shape{1, a->rows, a->cols}, " and b is ", shape_of(in.view),
            "; expected b to have ", a->cols, " rows");
    require_shape(out, shape);
    require_same_device(source.footprints[0], in);
    require_same_device(source.footprints[0], out);
    require_disjoint(out, in);
    for (const Footprint& array : source.footprints) require_disjoint(out, array);

    const Engine engine = check_sparse_options(source.device(), options);
    const bool is_plain = source.arrays.type == in.view.type && in.view.type == out.view.type && !out.view.is_empty();
    if (is_plain &&
        engine.backend.multiply_arrays(engine.context, source.arrays, source.transposed, in.view, out.view)) {
      return;
    }
    const spmul_sparse matrix = import_matrix(engine, source.arrays, source.transposed);
    const spmul_operand left{&matrix, nullptr, SPMUL_AS_IS}, right{nullptr, b, SPMUL_AS_IS};
    multiply_into(check_product(&left, &right, {.stream = engine.context.queue.stream}, &out), out.view);
  });
}
