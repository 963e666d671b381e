#include "api/general/matrix.hpp"

#include "cpu/general/backend.hpp"
#include "cuda/general/backend.hpp"

using namespace spmul;
using namespace spmul::general;

namespace spmul::api {
namespace {

OwnedCsr kept(OwnedCsr matrix) {
  for (Buffer* buffer : {&matrix.offsets, &matrix.columns, &matrix.values}) buffer->forget_stream();
  return matrix;
}

/// Whether an array of `from` can be read as `to`, since the cast would leave its bits alone.
bool shares_bits(Type from, Type to) {
  const bool are_integers = kind_of(from) == Kind::integer && kind_of(to) == Kind::integer;
  return from == to || (are_integers && size_of(from) == size_of(to));
}

}  // namespace

Engine Engine::on(Queue queue, const Allocator& offered) {
  const Backend& backend = queue.device.kind == SPMUL_CUDA ? cuda::general_backend() : cpu::general_backend();
  return {backend, {queue, backend.allocator(offered)}};
}

void Engine::cast(const View& from, const View& to, bool conjugate) const {
  if (!to.is_empty()) backend.combine(context, Combination::cast(from, to, conjugate));
}

Storage::Storage(const Engine& engine, OwnedCsr matrix)
    : stored_(matrix.view()),
      device_(engine.context.queue.device),
      allocator_(engine.context.allocator),
      pending_(engine.backend.track_work()) {
  engine.backend.wait(engine.context.queue);
  sides_[0].matrix = kept(std::move(matrix));
}

template <class Make>
auto Storage::derive(Stream stream, Make make) {
  const Engine maker = engine(stream);
  maker.backend.require_can_wait(maker.context.queue, "the first use of a sparse matrix in each direction and type");
  auto made = make(maker);
  maker.backend.wait(maker.context.queue);
  return made;
}

Storage::Side& Storage::side(Stream stream, bool transposed) {
  Side& found = sides_[transposed ? 1 : 0];
  if (!found.matrix) {
    found.matrix = kept(derive(stream, [&](const Engine& e) { return e.backend.transpose(e.context, stored_); }));
  }
  return found;
}

Csr Storage::form(Stream stream, bool transposed, Type type, bool conjugated) {
  const std::scoped_lock lock(mutex_);
  Side& found = side(stream, transposed);
  const Csr matrix = found.matrix->view();
  if (shares_bits(matrix.type, type) && !conjugated) return matrix.with_values(type, matrix.values);
  for (const Values& values : found.converted) {
    if (values.type == type && values.conjugated == conjugated) return matrix.with_values(type, values.buffer.data());
  }
  Buffer buffer = derive(stream, [&](const Engine& e) {
    Buffer converted(e.context, matrix.entries, size_of(type));
    e.cast(matrix.value_view(), row_major_view(converted.data(), type, 1, matrix.entries), conjugated);
    return converted;
  });
  buffer.forget_stream();
  found.converted.push_back({type, conjugated, std::move(buffer)});
  return matrix.with_values(type, found.converted.back().buffer.data());
}

const Analysis* Storage::analysis(Stream stream, bool transposed) {
  const std::scoped_lock lock(mutex_);
  Side& found = side(stream, transposed);
  if (!found.analysis) {
    found.analysis =
        derive(stream, [&](const Engine& e) { return e.backend.analyse(e.context, found.matrix->view()); });
  }
  return found.analysis->get();
}

std::size_t Storage::bytes() {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const auto& [matrix, converted, analysis] : sides_) {
    if (matrix) total += matrix->offsets.bytes() + matrix->columns.bytes() + matrix->values.bytes();
    for (const Values& values : converted) total += values.buffer.bytes();
    if (analysis && *analysis) total += (*analysis)->bytes();
  }
  return total;
}

void Storage::note_use(Stream stream) {
  if (pending_) pending_->add({device_, stream});
}

}  // namespace spmul::api

void spmul_sparse::write(const View& dense, Stream stream) const {
  if (dense.is_empty()) return;
  const api::UseScope use(storage.get(), stream);
  const api::Engine engine = storage->engine(stream);
  Csr matrix = storage->stored();
  Buffer converted;
  if (dense.type != matrix.type || conjugated) {
    converted = Buffer(engine.context, matrix.entries, size_of(dense.type));
    matrix = matrix.with_values(dense.type, converted.data());
    engine.cast(storage->stored().value_view(), matrix.value_view(), conjugated && is_complex(type()));
  }
  engine.backend.to_dense(engine.context, matrix, transposed ? dense.transposed() : dense);
}
