// The product that is sampled at a pattern's entries.
#include "api/boundary.hpp"
#include "api/general/checks.hpp"

using namespace spmul;
using namespace spmul::api;
using namespace spmul::general;

namespace {

/// `b` is the transpose of the second factor. They are summed in the type of `values`.
void sample(const Engine& engine, const spmul_sparse& pattern, const Input& a, const Input& b, const View& values) {
  Stream stream = engine.context.queue.stream;
  const Csr entries = pattern.pattern_by_rows(stream);
  if (a.is_sparse()) {
    const UseScope use_a(a.sparse.storage.get(), stream), use_b(b.sparse.storage.get(), stream);
    const HeldCsr left = a.sparse.by_rows(stream, values.type), right = b.sparse.by_rows(stream, values.type);
    return engine.backend.sample_sparse(engine.context, {entries, left, right, values.data}, {}, nullptr);
  }
  const Analysis* analysis = pattern.storage->analysis(stream, pattern.transposed);
  const Temporary left(engine, a.dense, values.type, a.conjugate_dense);
  const Temporary right(engine, b.dense, values.type, b.conjugate_dense);
  engine.backend.sample_dense(engine.context, {entries, left.view, right.view, values.data}, analysis);
}

}  // namespace

spmul_status spmul_general_sddmm(const spmul_sparse* pattern, const spmul_operand* a, const spmul_operand* b,
                                 const spmul_dense* values, spmul_stream stream) {
  return guarded(__func__, [&] {
    const spmul_sparse& m = required(pattern, "pattern");
    const CheckedInput left = check_matrix(a, "a"), right = check_matrix(b, "b");
    require(left.input.is_sparse() == right.input.is_sparse(), "one of a and b is sparse; expected both or neither");
    const Shape shape = check_factors(left, right);
    require_same_device(footprint_of(m, "pattern"), left.memory);
    require(shape_of(m) == shape, "pattern is ", shape_of(m), "; expected ", shape, ", as the product is");
    const DenseOperand memory = check_output(values, "values");
    const View out = check_values(memory, m);
    require_disjoint(memory, left);
    require_disjoint(memory, right);
    const Type natural = promote(left.input.type(), right.input.type());
    require_same_kind_cast(natural, out.type, "values");
    if (out.is_empty()) return;

    const UseScope use(m.storage.get(), stream);
    const Engine engine = m.storage->engine(stream);
    const Type wide = at_least_as_wide(natural, out.type);
    const Type type = left.input.is_sparse() ? sum_type(wide) : wide == out.type ? wide : unrounded(wide);
    if (type == out.type) return sample(engine, m, left.input, right.input.transposed(), out);
    const Temporary sums(engine, type, 1, out.cols);
    sample(engine, m, left.input, right.input.transposed(), sums.view);
    engine.cast(sums.view, out, false);
  });
}
