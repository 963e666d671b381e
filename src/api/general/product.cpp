#include "api/general/product.hpp"

#include "api/general/packed.hpp"

namespace spmul::api {

using namespace general;

namespace {

/// Half-precision products that go on to be scaled or widened are kept in fp32, so that they are rounded only once.
Type unrounded(Type compute_type) { return is_half(compute_type) ? Type::fp32 : compute_type; }

void multiply_sparse_by_dense(const Engine& engine, const spmul_sparse& a, const Input& b, const Scaling& scaling) {
  const Type type = scaling.out.type;
  Stream stream = engine.context.queue.stream;
  const UseScope use(a.storage.get(), stream);
  const Analysis* analysis = a.storage->analysis(stream, a.transposed);
  if (multiply_packed(engine, a, b.dense, scaling)) return;
  const HeldCsr matrix = a.by_rows(stream, type);
  Temporary converted;
  if (b.dense.type != type || b.conjugate_dense) {
    converted = Temporary(engine, type, b.rows(), b.cols());
    engine.cast(b.dense, converted.view, b.conjugate_dense);
  }
  engine.backend.multiply_dense(engine.context, matrix, analysis,
                                converted.view.is_present() ? converted.view : b.dense, scaling);
}

/// For a product with one dense factor, in the type of scaling.out.
void multiply_mixed(const Engine& engine, const GeneralProduct& product, const Scaling& scaling) {
  if (product.a.is_sparse()) return multiply_sparse_by_dense(engine, product.a.sparse, product.b, scaling);
  multiply_sparse_by_dense(engine, product.b.transposed().sparse, product.a.transposed(),
                           {scaling.out.transposed(), scaling.alpha, scaling.beta, scaling.c.transposed()});
}

/// Whether the kernel that multiplies can also scale, and write a result of `type`.
bool has_one_type(const GeneralProduct& product, Type type) {
  const auto& c = product.c;
  return product.compute_type == type && product.scaling_type == type &&
         (!c || (c->type() == type && !c->conjugate_dense));
}

/// A matrix that is not yet anybody's.
struct Oriented {
  OwnedCsr matrix;
  bool transposed;
};

/// A B in `type`. Two factors that are stored by columns are multiplied as they lie, to give (A B)^T.
Oriented multiply_both_sparse(const Engine& engine, const GeneralProduct& product, Type type) {
  engine.backend.require_can_wait(engine.context.queue, "a product of two sparse matrices");
  const bool transposed = product.a.sparse.transposed && product.b.sparse.transposed;
  const spmul_sparse left = transposed ? product.b.transposed().sparse : product.a.sparse;
  const spmul_sparse right = transposed ? product.a.transposed().sparse : product.b.sparse;
  // A later step may fail while these are still being read.
  const UseScope use_left(left.storage.get(), product.stream), use_right(right.storage.get(), product.stream);
  return {engine.backend.multiply_sparse(engine.context, left.by_rows(product.stream, sum_type(type)),
                                         right.by_rows(product.stream, sum_type(type)), type, product.scratch_bytes),
          transposed};
}

/// The values of `matrix` times `factor`, worked out in `arithmetic` and stored as `type`.
Buffer scaled_values(const Engine& engine, const Csr& matrix, Factor factor, Type arithmetic, Type type) {
  Temporary values(engine, type, 1, matrix.entries);
  if (matrix.entries > 0) {
    engine.backend.combine(engine.context, {{values.view, factor}, matrix.value_view(), arithmetic});
  }
  return std::move(values.buffer);
}

void rescale(const Engine& engine, OwnedCsr& matrix, Factor factor, Type arithmetic, Type type) {
  if (factor.is_one() && matrix.type == type && arithmetic == type) return;
  matrix.values = scaled_values(engine, matrix.view(), factor, arithmetic, type);
  matrix.type = type;
}

spmul_sparse adopt(const Engine& engine, Oriented result) {
  return {std::make_shared<Storage>(engine, std::move(result.matrix)), result.transposed};
}

}  // namespace

void multiply_into(const GeneralProduct& product, const View& out) {
  if (out.is_empty()) return;
  const Engine engine = product.first_sparse().engine(product.stream);
  const auto& c = product.c;
  Scaling scaling{out, product.alpha, product.beta, c ? c->dense : View{}};
  Temporary dense_c;
  if (c && c->is_sparse()) {
    dense_c = Temporary(engine, c->type(), out.rows, out.cols);
    c->sparse.write(dense_c.view, product.stream);
    scaling.c = dense_c.view;
  }
  const bool conjugate_c = c && c->conjugate_dense;
  const bool are_both_sparse = product.a.is_sparse() && product.b.is_sparse();
  if (has_one_type(product, out.type) && !are_both_sparse) return multiply_mixed(engine, product, scaling);

  const Type type = unrounded(product.compute_type);
  std::optional<spmul_sparse> sparse_product;
  if (are_both_sparse) {
    sparse_product = adopt(engine, multiply_both_sparse(engine, product, type));
    if (scaling.is_plain()) return sparse_product->write(out, product.stream);
  }
  const Temporary dense_product(engine, type, out.rows, out.cols);
  if (sparse_product)
    sparse_product->write(dense_product.view, product.stream);
  else
    multiply_mixed(engine, product, {dense_product.view});
  engine.backend.combine(engine.context, {scaling, dense_product.view, product.scaling_type, false, conjugate_c});
}

std::string explain_product(const GeneralProduct& product, const View& out) {
  if (out.is_empty()) return "none: the result is empty";
  if (product.a.is_sparse() && product.b.is_sparse()) return "csr: both factors are sparse";
  const Engine engine = product.first_sparse().engine(product.stream);
  const Type type = has_one_type(product, out.type) ? out.type : unrounded(product.compute_type);
  if (product.a.is_sparse()) return explain_packing(engine, product.a.sparse, product.b.dense, type);
  return explain_packing(engine, product.b.transposed().sparse, product.a.dense.transposed(), type);
}

spmul_sparse multiply_into_sparse(const GeneralProduct& product) {
  const Type type = product.result_type;
  const Engine engine = product.first_sparse().engine(product.stream);
  engine.backend.require_can_wait(engine.context.queue, "a product with a sparse result");
  const auto& c = product.c;
  if (!product.a.is_sparse() || !product.b.is_sparse() || (c && !c->is_sparse())) {
    const Temporary dense(engine, type, product.a.rows(), product.b.cols());
    multiply_into(product, dense.view);
    return adopt(engine, {engine.backend.from_dense(engine.context, dense.view), false});
  }
  if (!c && product.alpha.is_one() && type == product.compute_type) {
    return adopt(engine, multiply_both_sparse(engine, product, type));
  }

  Oriented result = multiply_both_sparse(engine, product, unrounded(product.compute_type));
  const Type arithmetic = unrounded(product.scaling_type);
  rescale(engine, result.matrix, product.alpha, arithmetic, c ? arithmetic : type);
  if (c) {
    const UseScope use(c->sparse.storage.get(), product.stream);
    const HeldCsr addend = (result.transposed ? c->transposed() : *c).sparse.by_rows(product.stream, c->type());
    const Buffer values = scaled_values(engine, addend, product.beta, arithmetic, arithmetic);
    result.matrix =
        engine.backend.add(engine.context, result.matrix.view(), addend.with_values(arithmetic, values.data()));
    rescale(engine, result.matrix, Factor::one(), arithmetic, type);
  }
  return adopt(engine, std::move(result));
}

}  // namespace spmul::api
