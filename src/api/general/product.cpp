#include "api/general/product.hpp"

#include "api/general/packed.hpp"
#include "api/general/sum.hpp"

namespace spmul::api {

using namespace general;

namespace {

void multiply_sparse_by_dense(const Engine& engine, const spmul_sparse& a, const Input& b, const Scaling& scaling,
                              const Algebra& algebra) {
  const Type type = scaling.out.type;
  Stream stream = engine.context.queue.stream;
  const UseScope use(a.storage.get(), stream);
  const Analysis* analysis = a.storage->analysis(stream, a.transposed);
  if (algebra.is_arithmetic() && multiply_packed(engine, a, b.dense, scaling)) return;
  const HeldCsr matrix = a.by_rows(stream, type);
  const Temporary converted(engine, b.dense, type, b.conjugate_dense);
  engine.backend.multiply_dense(engine.context, matrix, analysis, converted.view, scaling, algebra);
}

/// For a product with one dense factor, in the type of scaling.out.
void multiply_mixed(const Engine& engine, const GeneralProduct& product, const Scaling& scaling) {
  if (product.a.is_sparse())
    return multiply_sparse_by_dense(engine, product.a.sparse, product.b, scaling, product.algebra);
  multiply_sparse_by_dense(engine, product.b.transposed().sparse, product.a.transposed(),
                           {scaling.out.transposed(), scaling.alpha, scaling.beta, scaling.c.transposed()},
                           product.algebra);
}

/// Whether the kernel that multiplies can also scale, and write a result of `type`.
bool has_one_type(const GeneralProduct& product, Type type) {
  const auto& c = product.c;
  return product.compute_type == type && product.scaling_type == type &&
         (!c || (c->type() == type && !c->conjugate_dense));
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
    sparse_product = multiply_both_sparse(engine, product, type);
    if (scaling.is_plain()) return sparse_product->write(out, product.stream, product.algebra.identity());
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
  if (!product.algebra.is_arithmetic()) return "csr: the tensor cores take no minimum or maximum";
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
    return {std::make_shared<Storage>(engine, engine.backend.from_dense(engine.context, dense.view))};
  }
  if (!c && product.alpha.is_one() && type == product.compute_type) return multiply_both_sparse(engine, product, type);
  const Term term{multiply_both_sparse(engine, product, unrounded(product.compute_type)), product.alpha};
  const Type arithmetic = unrounded(product.scaling_type);
  return c ? sum(engine, term, {c->sparse, product.beta}, arithmetic, type) : scaled(engine, term, arithmetic, type);
}

}  // namespace spmul::api
