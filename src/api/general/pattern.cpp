#include "api/general/pattern.hpp"

namespace spmul::api {

using namespace general;

Pattern::Pattern(const Engine& engine, OwnedCsr& matrix)
    : by_rows_(matrix.view().with_values({}, nullptr)),
      device_(engine.context.queue.device),
      allocator_(engine.context.allocator),
      offsets_(std::move(matrix.offsets)),
      columns_(std::move(matrix.columns)),
      pending_(engine.backend.track_work()) {
  offsets_.forget_stream();
  columns_.forget_stream();
}

const OwnedCsr& Pattern::transpose(Stream stream) {
  const Engine maker = engine(stream);
  const auto fill = [&](Forms::Form& form) { form.matrix = maker.backend.transpose(maker.context, by_rows_); };
  return *forms_.get(maker, {Forms::Key::Kind::transpose}, fill).matrix;
}

Csr Pattern::side(Stream stream, bool transposed) {
  return transposed ? transpose(stream).view().with_values({}, nullptr) : by_rows_;
}

const Analysis* Pattern::analysis(Stream stream, bool transposed) {
  const Csr matrix = side(stream, transposed);
  const Engine maker = engine(stream);
  const auto fill = [&](Forms::Form& form) { form.analysis = maker.backend.analyse(maker.context, matrix); };
  return forms_.get(maker, {Forms::Key::Kind::analysis, transposed}, fill).analysis.get();
}

Permutation Pattern::into_side(Stream stream, bool transposed) {
  const OwnedCsr& sources = transpose(stream);
  return {{sources.values.data(), sources.type == Type::int64}, sources.entries, !transposed};
}

void Pattern::note_use(Stream stream) {
  if (pending_) pending_->add({device_, stream});
}

}  // namespace spmul::api
