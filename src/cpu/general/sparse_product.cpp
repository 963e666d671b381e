// Sparse x sparse, row by row. One pass counts each row's entries, so that the result is allocated once and at its
// exact size, or refused before any of it is computed. A second pass fills it.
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

using Pass = void (*)(RowProducts& worker, Range rows, const OwnedCsr& result);

void count_rows(RowProducts& worker, Range rows, const OwnedCsr& result) {
  worker.count(rows, result.offsets.data<std::int64_t>());
}

template <class T>
void fill_rows(RowProducts& worker, Range rows, const OwnedCsr& result) {
  worker.fill<T>(rows, result);
}

/// These loops are scalar. With FMA at hand, GCC would fuse some complex products in spite of -ffp-contract=off.
template <Pass pass>
Pass for_this_processor() {
  if (instruction_set() == InstructionSet::portable) return pass;
  return BitsTarget::run<pass, RowProducts&, Range, const OwnedCsr&>;
}

/// The most scratch that one thread's merges can take.
std::int64_t merge_bytes(const SparseFactors& factors) {
  std::int64_t longest = 0;
  for (std::int64_t row = 0; row < factors.a.rows; ++row) {
    longest = std::max(longest, factors.products[row + 1] - factors.products[row] + factors.a.length(row));
  }
  return 2 * longest * std::int64_t{sizeof(std::uint64_t)};
}

}  // namespace

OwnedCsr GeneralBackend::multiply_sparse(const Context& context, const Csr& a, const Csr& b, Type type,
                                         std::size_t scratch_bytes) const {
  const Buffer products = count_products(context, a, b);
  SparseFactors factors{a, b, products.data<std::int64_t>()};
  const std::int64_t total = factors.products[a.rows];
  const auto budget = static_cast<std::int64_t>(std::min<std::size_t>(scratch_bytes, INT64_MAX));

  // Clearing the dense accumulator, and making the words, must be small beside the products.
  factors.may_go_dense = RowProducts::dense_bytes(b) <= budget && b.cols / 8 <= total;
  const std::int64_t worker_bytes = factors.may_go_dense ? RowProducts::dense_bytes(b) : merge_bytes(factors);
  OwnedWords words;
  if (factors.may_go_dense && total / 8 >= b.entries) words = OwnedWords(context, b, (budget - worker_bytes) / 2);
  factors.words = words.view();

  // Each worker keeps its scratch from task to task, and no more run than the budget holds.
  const RowTasks tasks(factors.products, a.rows);
  const std::int64_t affordable = std::max<std::int64_t>((budget - words.bytes()) / (worker_bytes + 1), 1);
  const std::int64_t workers = std::min({affordable, tasks.count(), std::int64_t{thread_count()}});
  OwnedCsr result(context, type, a.rows, b.cols);
  const auto run = [&](Pass pass) {
    std::atomic<std::int64_t> next = 0;
    parallel_for(workers, [&](std::int64_t /*worker*/, int /*thread*/) {
      RowProducts worker(context, factors);
      for (std::int64_t task = next++; task < tasks.count(); task = next++) pass(worker, tasks[task], result);
    });
  };
  run(for_this_processor<count_rows>());
  result.allocate_entries(context, lengths_to_offsets(result.offsets.data<std::int64_t>(), a.rows));
  run(visit_element_type(type, []<class T>() { return for_this_processor<fill_rows<T>>(); }));
  return result;
}

}  // namespace spmul::cpu
