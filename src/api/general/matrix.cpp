#include "api/general/matrix.hpp"

#include <utility>

#include "core/general/packed_backend.hpp"

using namespace spmul;
using namespace spmul::general;

namespace spmul::api {
namespace {

/// Whether an array of `from` can be read as `to`, since the cast would leave its bits alone.
bool shares_bits(Type from, Type to) {
  const bool are_integers = kind_of(from) == Kind::integer && kind_of(to) == Kind::integer;
  return from == to || (are_integers && size_of(from) == size_of(to));
}

std::shared_ptr<Pattern> take_pattern(const Engine& engine, OwnedCsr& matrix) {
  engine.backend.wait(engine.context.queue);
  return std::make_shared<Pattern>(engine, matrix);
}

}  // namespace

Storage::Storage(const Engine& engine, OwnedCsr matrix)
    : pattern_(take_pattern(engine, matrix)),
      stored_(pattern_->side(engine.context.queue.stream, false).with_values(matrix.type, matrix.values.data())),
      values_(std::move(matrix.values)),
      pending_(engine.backend.track_work()) {
  values_.forget_stream();
}

Storage::Storage(const Engine& engine, std::shared_ptr<Pattern> pattern, bool side, Type type, Buffer values)
    : pattern_(std::move(pattern)),
      side_(side),
      stored_(pattern_->side(engine.context.queue.stream, side).with_values(type, values.data())),
      values_(std::move(values)),
      pending_(engine.backend.track_work()) {
  engine.backend.wait(engine.context.queue);
  values_.forget_stream();
}

Storage::Storage(Stream stream, const Storage& model, bool transposed, Type type, const void* values)
    : pattern_(model.pattern_),
      side_(model.side(transposed)),
      stored_(pattern_->side(stream, side_).with_values(type, values)),
      known_products_(model.known_products_) {}

std::size_t Storage::bytes() const {
  return pattern_->bytes() + values_.bytes() + forms_.bytes() + known_products_->bytes();
}

Buffer Storage::derive_values(const Engine& engine, bool transposed, Type type, bool conjugated) {
  Temporary converted;
  if (!transposed || !shares_bits(stored_.type, type) || conjugated) {
    converted = Temporary(engine, type, 1, stored_.entries);
    engine.cast(stored_.value_view(), converted.view, conjugated);
    if (!transposed) return std::move(converted.buffer);
  }
  Buffer moved(engine.context, stored_.entries, size_of(type));
  engine.backend.permute(engine.context, pattern_->into_side(engine.context.queue.stream, side(true)), type,
                         converted.view.is_present() ? converted.view.data : stored_.values, moved.data());
  return moved;
}

HeldCsr Storage::form(Stream stream, bool transposed, Type type, bool conjugated) {
  if (shares_bits(stored_.type, type) && !transposed && !conjugated) {
    // Kernels load a complex number at once, but the caller's need only be aligned as its parts are.
    if (is_aligned(stored_.values, size_of(type))) return {stored_.with_values(type, stored_.values)};
  }
  const Csr matrix = pattern_->side(stream, side(transposed));
  const Engine maker = engine(stream);
  if (!owns_values()) {
    Buffer values = derive_values(maker, transposed, type, conjugated);
    return {matrix.with_values(type, values.data()), std::move(values)};
  }
  const Type kept = shares_bits(stored_.type, type) ? stored_.type : type;
  const auto fill = [&](Forms::Form& form) { form.values = derive_values(maker, transposed, kept, conjugated); };
  const Forms::Key key{Forms::Key::Kind::values, transposed, kept, conjugated};
  return {matrix.with_values(type, forms_.get(maker, key, fill).values.data())};
}

const Analysis* Storage::packed(Stream stream, bool transposed, Type type) {
  const HeldCsr matrix = form(stream, transposed, type, false);
  const Engine maker = engine(stream);
  const auto fill = [&](Forms::Form& made) { made.analysis = maker.backend.packed()->pack(maker.context, matrix); };
  return forms_.get(maker, {Forms::Key::Kind::packed, transposed, type}, fill).analysis.get();
}

void Storage::note_use(Stream stream) {
  if (pending_)
    pending_->add({device(), stream});
  else
    pattern_->note_use(stream);
}

}  // namespace spmul::api

void spmul_sparse::write(const View& dense, Stream stream, Factor background) const {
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
  engine.backend.to_dense(engine.context, matrix, transposed ? dense.transposed() : dense, background);
}
