// Sparse x sparse, row by row. One pass counts each row's entries, so that the result is allocated once and at its
// exact size, or refused before any of it is computed. A second pass fills it. A repeat needs only that one.
#include <atomic>

#include "cpu/general/operations.hpp"
#include "cpu/general/row_products.hpp"
#include "cpu/general/targets.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

Buffer count_products(const Context& context, const Csr& a, const Csr& b) {
  Buffer buffer(context, a.rows + 1, sizeof(std::int64_t));
  auto* products = buffer.data<std::int64_t>();
  for_each_row(a.offsets, a.rows, [&](std::int64_t row) {
    std::int64_t sum = 0;
    for (std::int64_t i = a.offsets[row]; i < a.offsets[row + 1]; ++i) sum += b.length(a.columns[i]);
    products[row + 1] = sum;
  });
  lengths_to_offsets(products, a.rows);
  return buffer;
}

/// The memory behind PatternWords. It stays empty unless a word stands for several entries, and all fit in `budget`.
class OwnedWords {
 public:
  OwnedWords() = default;

  OwnedWords(const Context& context, const Csr& b, std::int64_t budget) {
    if ((b.rows + 1) * 8 > budget) return;
    const auto word_at = [&](std::int64_t at) { return static_cast<std::uint32_t>(b.columns[at]) / 64; };
    Buffer counted(context, b.rows + 1, sizeof(std::int64_t));
    auto* offsets = counted.data<std::int64_t>();
    for_each_row(b.offsets, b.rows, [&](std::int64_t row) {
      std::int64_t words = b.length(row) > 0 ? 1 : 0;
      for (std::int64_t at = b.offsets[row] + 1, end = b.offsets[row + 1]; at < end; ++at) {
        words += word_at(at) != word_at(at - 1) ? 1 : 0;
      }
      offsets[row + 1] = words;
    });
    const std::int64_t words = lengths_to_offsets(offsets, b.rows);
    if (2 * words > b.entries || (b.rows + 1) * 8 + words * 12 > budget) return;

    offsets_ = std::move(counted);
    indices_ = Buffer(context, words, sizeof(std::uint32_t));
    bits_ = Buffer(context, words, sizeof(std::uint64_t));
    for_each_row(b.offsets, b.rows, [&](std::int64_t row) {
      std::int64_t to = offsets[row] - 1;
      std::uint64_t bits = 0;
      for (std::int64_t at = b.offsets[row], first = at, end = b.offsets[row + 1]; at < end; ++at) {
        const bool is_new = at == first || word_at(at) != word_at(at - 1);
        to += is_new ? 1 : 0;
        bits = (is_new ? 0 : bits) | std::uint64_t{1} << (b.columns[at] & 63);
        indices_.data<std::uint32_t>()[to] = word_at(at);
        bits_.data<std::uint64_t>()[to] = bits;
      }
    });
  }

  [[nodiscard]] PatternWords view() const {
    return {offsets_.data<std::int64_t>(), indices_.data<std::uint32_t>(), bits_.data<std::uint64_t>()};
  }
  [[nodiscard]] std::int64_t bytes() const {
    return static_cast<std::int64_t>(offsets_.bytes() + indices_.bytes() + bits_.bytes());
  }

 private:
  Buffer offsets_, indices_, bits_;
};

using Pass = void (*)(RowProducts& worker, Range rows, const Unfinished& result);

void count_rows(RowProducts& worker, Range rows, const Unfinished& result) { worker.count(rows, result.offsets); }

template <class Ring, bool is_repeat>
void fill_rows(RowProducts& worker, Range rows, const Unfinished& result) {
  worker.fill<Ring, is_repeat>(rows, result);
}

/// These loops are scalar. With FMA at hand, GCC would fuse some complex products in spite of -ffp-contract=off.
template <Pass pass>
Pass for_this_processor() {
  if (instruction_set() == InstructionSet::portable) return pass;
  return BitsTarget::run<pass, RowProducts&, Range, const Unfinished&>;
}

/// The most scratch that one thread's merges can take.
std::int64_t merge_bytes(const SparseFactors& factors) {
  std::int64_t longest = 0;
  for (std::int64_t row = 0; row < factors.a.rows; ++row) {
    longest = std::max(longest, factors.products[row + 1] - factors.products[row] + factors.a.length(row));
  }
  return 2 * longest * std::int64_t{sizeof(std::uint64_t)};
}

struct ProductCounts final : Analysis {
  Buffer totals;  ///< Running totals over A's rows.

  [[nodiscard]] std::size_t bytes() const override { return totals.bytes(); }
};

/// The passes of one product over its rows, within the budget.
class Passes {
 public:
  Passes(const Context& context, const SparseProduct& product, const ProductCounts& counts)
      : context_(context),
        type_(product.type),
        factors_{product.a, product.b, counts.totals.data<std::int64_t>(), product.algebra},
        budget_(static_cast<std::int64_t>(std::min<std::size_t>(product.scratch_bytes, INT64_MAX))) {
    // Clearing the dense accumulator must be small beside the products.
    factors_.may_go_dense = RowProducts::dense_bytes(product.b) <= budget_ && product.b.cols / 8 <= total();
    worker_bytes_ = factors_.may_go_dense ? RowProducts::dense_bytes(product.b) : merge_bytes(factors_);
  }

  /// If that is small beside the products.
  void make_words() {
    if (!factors_.may_go_dense || total() / 8 < factors_.b.entries) return;
    words_ = OwnedWords(context_, factors_.b, (budget_ - worker_bytes_) / 2);
    factors_.words = words_.view();
  }

  void count(std::int64_t* offsets) const { run(for_this_processor<count_rows>(), {offsets}); }

  template <bool is_repeat>
  void fill(const Unfinished& result) const {
    const auto choose = []<class Ring>() { return for_this_processor<fill_rows<Ring, is_repeat>>(); };
    run(visit_ring(factors_.algebra, type_, choose), result);
  }

 private:
  [[nodiscard]] std::int64_t total() const { return factors_.products[factors_.a.rows]; }

  /// Each worker keeps its scratch from task to task, and no more run than the budget holds.
  void run(Pass pass, const Unfinished& result) const {
    const RowTasks tasks(factors_.products, factors_.a.rows);
    const std::int64_t affordable = std::max<std::int64_t>((budget_ - words_.bytes()) / (worker_bytes_ + 1), 1);
    const std::int64_t workers = std::min({affordable, tasks.count(), std::int64_t{thread_count()}});
    std::atomic<std::int64_t> next = 0;
    parallel_for(workers, [&](std::int64_t /*worker*/, int /*thread*/) {
      RowProducts worker(context_, factors_);
      for (std::int64_t task = next++; task < tasks.count(); task = next++) pass(worker, tasks[task], result);
    });
  }

  const Context& context_;
  Type type_;
  SparseFactors factors_;
  std::int64_t budget_, worker_bytes_ = 0;
  OwnedWords words_;
};

}  // namespace

SparseResult GeneralBackend::multiply_sparse(const Context& context, const SparseProduct& product) const {
  auto counts = std::make_unique<ProductCounts>();
  counts->totals = count_products(context, product.a, product.b);
  Passes passes(context, product, *counts);
  passes.make_words();
  OwnedCsr result(context, product.type, product.a.rows, product.b.cols);
  auto* offsets = result.offsets.data<std::int64_t>();
  passes.count(offsets);
  result.allocate_entries(context, lengths_to_offsets(offsets, result.rows));
  passes.fill<false>({offsets, result.columns.data<std::int32_t>(), result.values.data()});
  return {std::move(result), std::move(counts)};
}

Buffer GeneralBackend::multiply_again(const Context& context, const SparseProduct& product, const Csr& pattern,
                                      const Analysis* plan) const {
  Buffer values(context, pattern.entries, size_of(product.type));
  Passes(context, product, static_cast<const ProductCounts&>(*plan))
      .fill<true>(
          {const_cast<std::int64_t*>(pattern.offsets), const_cast<std::int32_t*>(pattern.columns), values.data()});
  return values;
}

}  // namespace spmul::cpu
