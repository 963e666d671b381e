#include "api/general/packed.hpp"

#include "core/general/packed_backend.hpp"

namespace spmul::api {

using namespace general;

namespace {

/// Whether the sparse values in b's type give the same terms as in the result's. Sums are in fp32 either way.
bool has_half_factors(const spmul_sparse& a, const View& b, Type type) {
  return is_half(b.type) && (type == b.type || (type == Type::fp32 && a.type() == b.type));
}

Csr sizes_of(const spmul_sparse& a) { return {a.type(), a.rows(), a.cols(), a.storage->stored().entries}; }

}  // namespace

bool multiply_packed(const Engine& engine, const spmul_sparse& a, const View& b, const Scaling& scaling) {
  const PackedBackend* backend = engine.backend.packed();
  if (backend == nullptr || !has_half_factors(a, b, scaling.out.type)) return false;
  Stream stream = engine.context.queue.stream;
  const auto [keeps_form, uses_form] = backend->choose(engine.context.queue, sizes_of(a), b, !a.storage->owns_values());
  const Analysis* form = nullptr;
  if (keeps_form) {
    // The first product makes what both kernels need, so that a graph can capture the next, whichever that takes.
    form = a.storage->packed(stream, a.transposed, b.type);
    static_cast<void>(a.by_rows(stream, scaling.out.type));
  }
  if (uses_form) backend->multiply(engine.context, a.by_rows(stream, b.type), form, b, scaling);
  return uses_form;
}

std::string explain_packing(const Engine& engine, const spmul_sparse& a, const View& b, Type type) {
  const PackedBackend* backend = engine.backend.packed();
  if (backend == nullptr) return "csr: the CPU has no other form";
  if (!has_half_factors(a, b, type)) return "csr: the tensor cores take two factors of one 16-bit type, summed in fp32";
  return backend->explain(engine.context.queue, sizes_of(a), b, !a.storage->owns_values());
}

}  // namespace spmul::api
