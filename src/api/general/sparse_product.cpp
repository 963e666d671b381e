// Sparse x sparse: a first product, a repeat on known patterns, or one under a mask.
#include <vector>

#include "api/general/product.hpp"

namespace spmul::api {

using namespace general;

namespace {

KnownProduct::Factor pattern_of(const spmul_sparse& matrix) {
  return {matrix.storage->pattern(), matrix.storage->side(matrix.transposed)};
}

/// The factors that may keep the product's pattern. One with another allocator might outlive the product's.
std::vector<KnownProducts*> keepers(const Engine& engine, const GeneralProduct& product) {
  std::vector<KnownProducts*> found;
  if (product.is_one_off) return found;
  const Allocator& ours = engine.context.allocator;
  for (const Storage* factor : {product.a.sparse.storage.get(), product.b.sparse.storage.get()}) {
    const Allocator& theirs = factor->pattern()->allocator();
    if (theirs.allocate == ours.allocate && theirs.user_data == ours.user_data) {
      found.push_back(&factor->known_products());
    }
  }
  return found;
}

/// Dropping a result must give back most of the memory if it is far larger than its factors.
bool is_worth_keeping(const SparseProduct& product, std::int64_t entries) {
  constexpr std::int64_t most_growth = 8;
  return entries * sizeof(std::int32_t) <= product.scratch_bytes ||
         entries <= most_growth * (product.a.entries + product.b.entries);
}

std::shared_ptr<Storage> multiply_whole(const Engine& engine, const GeneralProduct& asked, const spmul_sparse& left,
                                        const spmul_sparse& right, Type type) {
  const HeldCsr a = left.by_rows(asked.stream, sum_type(type)), b = right.by_rows(asked.stream, sum_type(type));
  const SparseProduct product{a, b, type, asked.scratch_bytes, asked.algebra};
  const std::vector<KnownProducts*> lists = keepers(engine, asked);
  std::shared_ptr<const KnownProduct> known;
  for (const KnownProducts* list : lists) {
    if (!known) known = list->find(pattern_of(left), pattern_of(right));
  }

  std::shared_ptr<Storage> result;
  if (known) {
    const Csr pattern = known->pattern->side(asked.stream, false);
    Buffer values = engine.backend.multiply_again(engine.context, product, pattern, known->plan.get());
    result = std::make_shared<Storage>(engine, known->pattern, false, type, std::move(values));
  } else {
    auto [matrix, plan] = engine.backend.multiply_sparse(engine.context, product);
    result = std::make_shared<Storage>(engine, std::move(matrix));
    if (!is_worth_keeping(product, result->stored().entries)) return result;
    known = std::make_shared<KnownProduct>(
        KnownProduct{pattern_of(left), pattern_of(right), result->pattern(), std::move(plan)});
  }
  for (KnownProducts* list : lists) list->keep(known);
  return result;
}

std::shared_ptr<Storage> multiply_masked(const Engine& engine, const GeneralProduct& product, const spmul_sparse& left,
                                         const spmul_sparse& right, const spmul_sparse& mask, Type type) {
  const UseScope use(mask.storage.get(), product.stream);
  const Csr pattern = mask.pattern_by_rows(product.stream);
  const Type sum = sum_type(type);
  const HeldCsr a = left.by_rows(product.stream, sum), b = right.with(SPMUL_TRANSPOSE).by_rows(product.stream, sum);
  const Temporary sums(engine, sum, 1, pattern.entries);
  const Buffer flags(engine.context, pattern.entries + 1, sizeof(std::int64_t));
  engine.backend.sample_sparse(engine.context, {pattern, a, b, sums.view.data}, product.algebra,
                               flags.data<std::int64_t>());
  const Temporary values(engine, sums.view, type, false);
  return std::make_shared<Storage>(
      engine,
      engine.backend.select(engine.context, pattern.with_values(type, values.view.data), flags.data<std::int64_t>()));
}

}  // namespace

spmul_sparse multiply_both_sparse(const Engine& engine, const GeneralProduct& product, Type type) {
  engine.backend.require_can_wait(engine.context.queue, "a product of two sparse matrices");
  // Two factors that are stored by columns are multiplied as they lie, to give (A B)^T.
  const bool transposed = product.a.sparse.transposed && product.b.sparse.transposed;
  const spmul_sparse left = transposed ? product.b.transposed().sparse : product.a.sparse;
  const spmul_sparse right = transposed ? product.a.transposed().sparse : product.b.sparse;
  // A later step may fail while these are still being read.
  const UseScope use_left(left.storage.get(), product.stream), use_right(right.storage.get(), product.stream);
  if (!product.mask) return {multiply_whole(engine, product, left, right, type), transposed};
  const spmul_sparse mask = product.mask->with(transposed ? SPMUL_TRANSPOSE : SPMUL_AS_IS);
  return {multiply_masked(engine, product, left, right, mask, type), transposed};
}

}  // namespace spmul::api
