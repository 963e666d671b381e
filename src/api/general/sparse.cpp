// The C functions that make, describe and convert a general sparse matrix.
#include <cmath>

#include "api/boundary.hpp"
#include "api/general/checks.hpp"

using namespace spmul;
using namespace spmul::api;
using namespace spmul::general;

namespace {

Engine engine_for_new_matrix(Device device, const spmul_sparse_options* given) {
  const auto options = read_options(given, spmul_sparse_options{});
  require((options.allocator.allocate == nullptr) == (options.allocator.deallocate == nullptr),
          "options.allocator has one function; expected both or neither");
  const Engine engine = Engine::on({device, options.stream}, options.allocator);
  engine.backend.require_can_wait(engine.context.queue, "making a sparse matrix");
  return engine;
}

/// Refuses integer repeats whose sum has wrapped in `matrix`. They are added again in fp64, where a sum that fits
/// differs from the matrix's only by rounding, and any other by a multiple of 2^bits.
void require_sums_fit(const Engine& engine, const ForeignArrays& given, const Csr& matrix) {
  if (kind_of(matrix.type) != Kind::integer || matrix.entries == given.entries) return;
  const Buffer wide_values(engine.context, given.entries, size_of(Type::fp64));
  ForeignArrays wide = given;
  wide.type = Type::fp64;
  wide.values = wide_values.data();
  engine.cast(row_major_view(given.values, given.type, 1, given.entries),
              row_major_view(wide.values, wide.type, 1, given.entries), false);
  const OwnedCsr sums = engine.backend.import_arrays(engine.context, wide);

  // 2^bits is scaled to 2^-24, the least fp16 value, so that rounding errors become zeros, which from_dense drops.
  const double scale = std::ldexp(1.0, -24 - 8 * size_of(matrix.type));
  const Buffer excess(engine.context, matrix.entries, size_of(Type::fp16));
  const View excesses = row_major_view(excess.data(), Type::fp16, 1, matrix.entries);
  const Scaling difference{excesses, {.real = scale}, {.real = -scale}, matrix.value_view()};
  engine.backend.combine(engine.context, {difference, sums.view().value_view(), Type::fp64});
  constexpr std::int64_t width = 1 << 20;  // A matrix may have more entries than any row has columns.
  for (std::int64_t first = 0; first < matrix.entries; first += width) {
    const View part =
        row_major_view(excess.data<std::uint16_t>() + first, Type::fp16, 1, std::min(width, matrix.entries - first));
    require(engine.backend.from_dense(engine.context, part).view().entries == 0,
            "repeated entries add up to more than ", matrix.type,
            " can hold; convert the values to a wider type first");
  }
}

Shape shape_of(const spmul_sparse& matrix) { return {1, matrix.rows(), matrix.cols()}; }

}  // namespace

spmul_status spmul_sparse_create(const spmul_sparse_arrays* arrays, const spmul_sparse_options* options,
                                 spmul_sparse** matrix) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(matrix, "matrix");
    const ArraysOperand source = check_arrays(arrays);
    const Engine engine = engine_for_new_matrix(source.device(), options);
    auto storage = std::make_shared<Storage>(engine, engine.backend.import_arrays(engine.context, source.arrays));
    require_sums_fit(engine, source.arrays, storage->stored());
    made = new spmul_sparse{std::move(storage), source.transposed};
  });
}

spmul_status spmul_sparse_from_dense(const spmul_dense* dense, const spmul_sparse_options* options,
                                     spmul_sparse** matrix) {
  return guarded(__func__, [&] {
    spmul_sparse*& made = required(matrix, "matrix");
    const DenseOperand source = require_general(check_input(dense, "dense"));
    const Engine engine = engine_for_new_matrix(source.device, options);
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
    for (int i = 0; i < 3; ++i) require_disjoint(footprints[i], footprints[(i + 1) % 3]);

    const UseScope use(m.storage.get(), stream);
    const Engine engine = m.storage->engine(stream);
    const HeldCsr source = m.storage->form(stream, m.transposed != by_columns, m.type(), false);
    engine.backend.export_indices(engine.context, source, target);
    engine.cast(source.value_view(), row_major_view(target.values, target.type, 1, entries), m.conjugated);
  });
}

spmul_status spmul_sparse_to_dense(const spmul_sparse* matrix, const spmul_dense* dense, spmul_stream stream) {
  return guarded(__func__, [&] {
    const spmul_sparse& m = required(matrix, "matrix");
    const DenseOperand target = require_general(check_output(dense, "dense"));
    require_same_device(footprint_of(m, "matrix"), target);
    require(shape_of(target.view) == shape_of(m), "dense is ", shape_of(target.view), "; expected ", shape_of(m));
    require_same_kind_cast(m.type(), target.view.type, "dense");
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
