// The C functions that make, add, describe and convert a general sparse matrix.
#include "api/boundary.hpp"
#include "api/general/checks.hpp"
#include "api/general/import.hpp"
#include "api/general/sum.hpp"

using namespace spmul;
using namespace spmul::api;
using namespace spmul::general;

spmul_status spmul_sparse_create(const spmul_sparse_arrays* arrays, const spmul_sparse_options* options,
                                 spmul_sparse** matrix) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(matrix, "matrix");
    const ArraysOperand source = check_arrays(arrays);
    const Engine engine = check_sparse_options(source.device(), options);
    made = new spmul_sparse(import_matrix(engine, source.arrays, source.transposed));
  });
}

spmul_status spmul_sparse_from_dense(const spmul_dense* dense, const spmul_sparse_options* options,
                                     spmul_sparse** matrix) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(matrix, "matrix");
    const DenseOperand source = require_general(check_input(dense, "dense"));
    const Engine engine = check_sparse_options(source.device, options);
    made = new spmul_sparse{std::make_shared<Storage>(engine, engine.backend.from_dense(engine.context, source.view))};
  });
}

spmul_status spmul_sparse_view(const spmul_sparse* matrix, spmul_operation operation, spmul_sparse** view) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(view, "view");
    check_operation(operation, "matrix");
    made = new spmul_sparse(required(matrix, "matrix").with(operation));
  });
}

spmul_status spmul_sparse_with_values(const spmul_sparse* matrix, const spmul_dense* values, spmul_stream stream,
                                      spmul_sparse** result) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(result, "result");
    const spmul_sparse& m = required(matrix, "matrix");
    const View lent = check_values(check_input(values, "values"), m);
    made = new spmul_sparse{std::make_shared<Storage>(stream, *m.storage, m.transposed, lent.type, lent.data)};
  });
}

spmul_status spmul_sparse_add(const spmul_sparse* a, const spmul_sparse* b, const spmul_add_options* options,
                              spmul_sparse** d) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(d, "d");
    const auto given = read_options(options, spmul_add_options{});
    const CheckedScalar alpha = check_scalar(given.alpha, "options.alpha", Factor::one());
    const CheckedScalar beta = check_scalar(given.beta, "options.beta", Factor::one());
    Type natural = promote_with_scalar(required(a, "a").type(), alpha.kind);
    if (b != nullptr) {
      require_same_device(footprint_of(*a, "a"), footprint_of(*b, "b"));
      require(shape_of(*a) == shape_of(*b), "a is ", shape_of(*a), " and b is ", shape_of(*b), "; expected one shape");
      natural = promote(natural, promote_with_scalar(b->type(), beta.kind));
    }
    const Type type = given.result_type == 0 ? natural : check_general_type(given.result_type, "the result");
    require_same_kind_cast(natural, type, "the result");
    const Type arithmetic = unrounded(at_least_as_wide(natural, type));
    const Engine engine = a->storage->engine(given.stream);
    engine.backend.require_can_wait(engine.context.queue, "making a sparse matrix");
    made = new spmul_sparse(b == nullptr ? scaled(engine, {*a, alpha.factor}, arithmetic, type)
                                         : sum(engine, {*a, alpha.factor}, {*b, beta.factor}, arithmetic, type));
  });
}

void spmul_sparse_destroy(spmul_sparse* matrix) { delete matrix; }

spmul_status spmul_sparse_get_info(const spmul_sparse* matrix, spmul_sparse_info* info) {
  return guarded(__func__, [&] {
    const spmul_sparse& m = required(matrix, "matrix");
    write_info(info, {.rows = m.rows(),
                      .cols = m.cols(),
                      .entries = m.storage->stored().entries,
                      .bytes = m.storage->bytes(),
                      .type = static_cast<spmul_type>(m.type()),
                      .layout = m.transposed ? SPMUL_CSC : SPMUL_CSR,
                      .device = m.storage->device()});
  });
}

spmul_status spmul_sparse_export(const spmul_sparse* matrix, const spmul_sparse_arrays* arrays, spmul_stream stream) {
  return guarded(__func__, [&] {
    const spmul_sparse& m = required(matrix, "matrix");
    const auto [target, by_columns, footprints] = check_arrays(arrays);
    require_same_device(footprint_of(m, "matrix"), footprints[0]);
    const Shape stated{1, arrays->rows, arrays->cols};
    const std::int64_t entries = m.storage->stored().entries;
    require(stated == shape_of(m) && target.entries == entries, "arrays is ", stated, " with ", target.entries,
            " entries; expected ", shape_of(m), " with ", entries);
    require_same_kind_cast(m.type(), target.type, "values");
    for (int i = 0; i < 3; ++i) {
      require_disjoint(footprints[i], footprints[(i + 1) % 3]);
      require_disjoint(footprints[i], footprint_of(m, "matrix"));
    }

    const UseScope use(m.storage.get(), stream);
    const Engine engine = m.storage->engine(stream);
    const HeldCsr source = m.storage->form(stream, m.transposed != by_columns, m.type(), false);
    engine.backend.export_indices(engine.context, source, target);
    engine.cast(source.value_view(), row_major_view(target.values, target.type, 1, entries), m.conjugated);
  });
}

spmul_status spmul_sparse_get_values(const spmul_sparse* matrix, const spmul_dense* values, spmul_stream stream) {
  return guarded(__func__, [&] {
    const spmul_sparse& m = required(matrix, "matrix");
    const DenseOperand memory = check_output(values, "values");
    const View target = check_values(memory, m);
    require_same_kind_cast(m.type(), target.type, "values");
    require_disjoint(memory, footprint_of(m, "matrix"));
    const UseScope use(m.storage.get(), stream);
    const HeldCsr source = m.storage->form(stream, m.transposed, m.type(), false);
    m.storage->engine(stream).cast(source.value_view(), target, m.conjugated);
  });
}

spmul_status spmul_sparse_to_dense(const spmul_sparse* matrix, const spmul_dense* dense, spmul_stream stream) {
  return guarded(__func__, [&] {
    const spmul_sparse& m = required(matrix, "matrix");
    const DenseOperand target = require_general(check_output(dense, "dense"));
    require_same_device(footprint_of(m, "matrix"), target);
    require_shape(target, shape_of(m));
    require_same_kind_cast(m.type(), target.view.type, "dense");
    require_disjoint(target, footprint_of(m, "matrix"));
    m.write(target.view, stream);
  });
}

spmul_status spmul_promote_types(spmul_type a, spmul_type b, spmul_type* promoted) {
  return guarded(__func__, [&] {
    const Type type = promote(check_general_type(a, "a"), check_general_type(b, "b"));
    required(promoted, "promoted") = static_cast<spmul_type>(type);
  });
}

spmul_status spmul_promote_with_scalar(spmul_type type, spmul_type scalar_type, spmul_type* promoted) {
  return guarded(__func__, [&] {
    const Kind kind = kind_of(check_general_type(scalar_type, "scalar_type"));
    required(promoted, "promoted") =
        static_cast<spmul_type>(promote_with_scalar(check_general_type(type, "type"), kind));
  });
}
