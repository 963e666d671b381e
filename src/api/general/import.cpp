#include "api/general/import.hpp"

#include <cmath>

#include "core/error.hpp"

namespace spmul::api {

using namespace general;

namespace {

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

}  // namespace

spmul_sparse import_matrix(const Engine& engine, const ForeignArrays& arrays, bool transposed) {
  auto storage = std::make_shared<Storage>(engine, engine.backend.import_arrays(engine.context, arrays));
  require_sums_fit(engine, arrays, storage->stored());
  return {std::move(storage), transposed};
}

}  // namespace spmul::api
