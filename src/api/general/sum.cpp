#include "api/general/sum.hpp"

namespace spmul::api {

using namespace general;

namespace {

/// The term by rows, or its transpose.
HeldCsr evaluate(const Engine& engine, const Term& term, bool transposed, Type arithmetic, Type type) {
  const spmul_sparse& m = term.matrix;
  const HeldCsr source = m.storage->form(engine.context.queue.stream, m.transposed != transposed, m.type(), false);
  Temporary values(engine, type, 1, source.entries);
  if (source.entries > 0) {
    engine.backend.combine(engine.context, {{values.view, term.factor}, source.value_view(), arithmetic, m.conjugated});
  }
  return {source.with_values(type, values.view.data), std::move(values.buffer)};
}

}  // namespace

spmul_sparse scaled(const Engine& engine, const Term& term, Type arithmetic, Type type) {
  const auto& [storage, transposed, conjugated] = term.matrix;
  const UseScope use(storage.get(), engine.context.queue.stream);
  // The values belong with the pattern, and so take its allocator.
  const Engine owner = storage->engine(engine.context.queue.stream);
  Buffer values = evaluate(owner, term, transposed, arithmetic, type).scratch;
  return {std::make_shared<Storage>(owner, storage->pattern(), storage->side(false), type, std::move(values)),
          transposed};
}

spmul_sparse sum(const Engine& engine, const Term& a, const Term& b, Type arithmetic, Type type) {
  Stream stream = engine.context.queue.stream;
  const UseScope use_a(a.matrix.storage.get(), stream), use_b(b.matrix.storage.get(), stream);
  const bool transposed = a.matrix.transposed;
  OwnedCsr total = engine.backend.add(engine.context, evaluate(engine, a, transposed, arithmetic, arithmetic),
                                      evaluate(engine, b, transposed, arithmetic, arithmetic));
  if (type != arithmetic) {
    total.values = Temporary(engine, total.view().value_view(), type, false).buffer;
    total.type = type;
  }
  return {std::make_shared<Storage>(engine, std::move(total)), transposed};
}

}  // namespace spmul::api
