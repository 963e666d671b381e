#include "api/general/matrix.hpp"

#include <mutex>
#include <utility>

#include "cpu/general/backend.hpp"
#include "cuda/backend.hpp"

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
  auto first = std::make_unique<Form>(Form{.key = {Key::Kind::matrix, false}});
  first->matrix = kept(std::move(matrix));
  forms_.add(std::move(first));
}

const Storage::Form* Storage::Forms::find(const Key& key) const {
  const Form* form = newest;
  while (form != nullptr && form->key != key) form = form->older;
  return form;
}

const Storage::Form& Storage::Forms::add(std::unique_ptr<Form> form) {
  form->older = newest;
  return *(newest = form.release());
}

Storage::Forms::~Forms() {
  for (const Form* form = newest; form != nullptr;) delete std::exchange(form, form->older);
}

template <class Fill>
const Storage::Form& Storage::derived(Stream stream, const Key& key, Fill fill) {
  if (const Form* found = forms_.find(key)) return *found;
  const std::scoped_lock lock(mutex_);
  if (const Form* found = forms_.find(key)) return *found;
  const Engine maker = engine(stream);
  maker.backend.require_can_wait(maker.context.queue, "the first use of a sparse matrix in each direction and type");
  auto form = std::make_unique<Form>(Form{.key = key});
  fill(maker, *form);
  maker.backend.wait(maker.context.queue);
  if (form->matrix) form->matrix = kept(*std::move(form->matrix));
  form->values.forget_stream();
  return forms_.add(std::move(form));
}

Csr Storage::side(Stream stream, bool transposed) {
  const auto transpose = [&](const Engine& e, Form& form) { form.matrix = e.backend.transpose(e.context, stored_); };
  return derived(stream, {Key::Kind::matrix, transposed}, transpose).matrix->view();
}

Csr Storage::form(Stream stream, bool transposed, Type type, bool conjugated) {
  const Csr matrix = side(stream, transposed);
  if (shares_bits(matrix.type, type) && !conjugated) return matrix.with_values(type, matrix.values);
  const auto convert = [&](const Engine& e, Form& form) {
    form.values = Buffer(e.context, matrix.entries, size_of(type));
    e.cast(matrix.value_view(), row_major_view(form.values.data(), type, 1, matrix.entries), conjugated);
  };
  return matrix.with_values(type,
                            derived(stream, {Key::Kind::values, transposed, type, conjugated}, convert).values.data());
}

const Analysis* Storage::analysis(Stream stream, bool transposed) {
  const Csr matrix = side(stream, transposed);
  const auto analyse = [&](const Engine& e, Form& form) { form.analysis = e.backend.analyse(e.context, matrix); };
  return derived(stream, {Key::Kind::analysis, transposed}, analyse).analysis.get();
}

std::size_t Storage::bytes() const {
  std::size_t total = 0;
  for (const Form* form = forms_.newest; form != nullptr; form = form->older) {
    if (const auto& matrix = form->matrix)
      total += matrix->offsets.bytes() + matrix->columns.bytes() + matrix->values.bytes();
    total += form->values.bytes() + (form->analysis ? form->analysis->bytes() : 0);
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
