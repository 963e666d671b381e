// One thread's rows of sparse x sparse, each with the accumulator that suits it:
//
//   one entry in A's row      a scaled copy of that row of B
//   products close together   a dense array of sums, with a ColumnSet to find them again
//   few products, far apart   a merge of B's rows, whose cost does not depend on B's width
//
// All add in the order of A's columns, so the choice does not change the bits.
#pragma once

#include <span>
#include <vector>

#include "core/general/csr.hpp"
#include "core/general/semiring.hpp"
#include "cpu/general/column_set.hpp"
#include "cpu/general/ranges.hpp"

namespace spmul::cpu {

/// B's pattern as the words of a ColumnSet. Where its columns cluster, that is far fewer insertions.
struct PatternWords {
  const std::int64_t* offsets = nullptr;
  const std::uint32_t* indices = nullptr;
  const std::uint64_t* bits = nullptr;
};

struct SparseFactors {
  general::Csr a, b;
  const std::int64_t* products;  ///< Running totals over A's rows.
  general::Algebra algebra;
  bool may_go_dense = false;
  PatternWords words{};
};

/// The result while it is being made. `columns` is written by a first product, and only read by a repeat.
struct Unfinished {
  std::int64_t* offsets;
  std::int32_t* columns;
  void* values;
};

class RowProducts {
 public:
  RowProducts(const general::Context& context, const SparseFactors& factors)
      : context_(context), a_(factors.a), b_(factors.b), factors_(factors) {}

  /// What the dense accumulator takes.
  static std::int64_t dense_bytes(const general::Csr& b) { return b.cols * size_of(b.type) + b.cols / 7; }

  /// Writes each row's length to offsets[row + 1].
  void count(Range rows, std::int64_t* offsets) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      std::int64_t length = 0;
      if (a_.length(row) == 1 || products(row) == 0) {
        length = products(row);
      } else if (!goes_dense(row)) {
        merge(row);
        for (std::size_t i = 0; i < keys_.size(); ++i) length += starts_column(i) ? 1 : 0;
      } else if (factors_.words.offsets != nullptr) {
        const Range span = insert_words(row);
        set_.drain(span.begin, span.end - 1,
                   [&](auto /*first*/, std::uint64_t bits) { length += std::popcount(bits); });
      } else {
        length = count_by_stamps(row);
      }
      offsets[row + 1] = length;
    }
  }

  /// In a repeat the columns are there already.
  template <class Ring, bool is_repeat>
  void fill(Range rows, const Unfinished& result) {
    const Ring ring(factors_.algebra);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      if (products(row) == 0) continue;
      const std::int64_t at = result.offsets[row];
      std::int32_t* columns = result.columns + at;
      auto* values = static_cast<typename Ring::Element*>(result.values) + at;
      if (a_.length(row) == 1) {
        fill_by_copy(ring, row, is_repeat ? nullptr : columns, values);
      } else if (is_repeat ? factors_.may_go_dense : goes_dense(row)) {
        if (!holds_identities_) prepare_sums(ring);
        if constexpr (is_repeat) {
          refill_densely(ring, row, {columns, result.columns + result.offsets[row + 1]}, values);
        } else {
          fill_densely(ring, row, columns, values);
        }
      } else {
        fill_by_merge(ring, row, is_repeat ? nullptr : columns, values);
      }
    }
  }

 private:
  [[nodiscard]] std::int64_t products(std::int64_t row) const {
    return factors_.products[row + 1] - factors_.products[row];
  }

  /// Calls visit(position in A, range of positions in B) for each row of B that is not empty. Returns their columns.
  template <bool reads_values = true, class Visit>
  Range for_each_term(std::int64_t row, Visit visit) const {
    // B's rows lie anywhere, so their offsets are fetched well ahead, and their entries once those have come.
    constexpr std::int64_t lookahead = 6, line = 64;
    Range span{b_.cols, 0};
    for (std::int64_t i = a_.offsets[row], end = a_.offsets[row + 1]; i < end; ++i) {
      if (i + 2 * lookahead < a_.entries) {
        __builtin_prefetch(b_.offsets + a_.columns[i + 2 * lookahead]);
        const std::int64_t later = b_.offsets[a_.columns[i + lookahead]];
        const auto fetch = [](const void* first) {
          __builtin_prefetch(first);
          __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(first) + line));
        };
        fetch(b_.columns + later);
        if constexpr (reads_values) fetch(b_.values_as<std::byte>() + later * sum_size_);
      }
      const Range entries{b_.offsets[a_.columns[i]], b_.offsets[a_.columns[i] + 1]};
      if (entries.size() == 0) continue;
      span.begin = std::min<std::int64_t>(span.begin, b_.columns[entries.begin]);
      span.end = std::max<std::int64_t>(span.end, b_.columns[entries.end - 1] + 1);
      visit(i, entries);
    }
    return span;
  }

  /// Testing a group of flags costs about half as much as merging one product.
  bool goes_dense(std::int64_t row) {
    if (!factors_.may_go_dense) return false;
    const auto fits = [&](std::int64_t width) { return width / (2 * ColumnSet::group_columns) <= products(row); };
    if (!fits(b_.cols) && !fits(for_each_term<false>(row, [](auto... /*term*/) {}).size())) return false;
    if (sums_.data() == nullptr) allocate_dense();
    return true;
  }

  [[gnu::noinline]] void allocate_dense() {
    const std::int64_t words = ceil_div(b_.cols, ColumnSet::group_columns) * ColumnSet::group_words;
    words_ = zeros(context_, words, sizeof(std::uint64_t));
    flags_ = zeros(context_, words, sizeof(ColumnSet::Flag));
    sums_ = zeros(context_, b_.cols, sum_size_);
    set_ = {words_.data<std::uint64_t>(), flags_.data<ColumnSet::Flag>()};
  }

  /// Counting needs no sums, so their memory holds the last row that met each column.
  std::int64_t count_by_stamps(std::int64_t row) {
    auto* stamps = sums_.data<std::uint32_t>();
    const auto stamp = static_cast<std::uint32_t>(row + 1);
    std::int64_t length = 0;
    for_each_term<false>(row, [&, columns = b_.columns](std::int64_t /*i*/, Range entries) {
      for (std::int64_t j = entries.begin; j < entries.end; ++j) {
        length += std::exchange(stamps[columns[j]], stamp) != stamp ? 1 : 0;
      }
    });
    return length;
  }

  Range insert_words(std::int64_t row) const {
    const auto [offsets, indices, bits] = factors_.words;
    const ColumnSet set = set_;
    std::uint32_t lowest = UINT32_MAX, highest = 0;
    for (std::int64_t i = a_.offsets[row], end = a_.offsets[row + 1]; i < end; ++i) {
      const Range words{offsets[a_.columns[i]], offsets[a_.columns[i] + 1]};
      if (words.size() == 0) continue;
      lowest = std::min(lowest, indices[words.begin]);
      highest = std::max(highest, indices[words.end - 1]);
      for (std::int64_t j = words.begin; j < words.end; ++j) set.insert(indices[j], bits[j]);
    }
    return {lowest * ColumnSet::word_columns, (highest + 1) * ColumnSet::word_columns};
  }

  template <class Ring>
  [[gnu::noinline]] void prepare_sums(const Ring& ring) {
    if (sums_.data() == nullptr) sums_ = zeros(context_, b_.cols, sum_size_);
    if constexpr (!Ring::is_arithmetic) std::fill_n(sums_.data<typename Ring::Sum>(), b_.cols, ring.identity());
    holds_identities_ = true;
  }

  /// Null `columns` are not written.
  template <class Ring, class T>
  void fill_by_copy(const Ring ring, std::int64_t row, std::int32_t* columns, T* values) const {
    using Sum = typename Ring::Sum;
    for_each_term(row, [&](std::int64_t i, Range entries) {
      const Sum factor = a_.values_as<Sum>()[i], *of_b = b_.values_as<Sum>();
      if (columns != nullptr) std::copy_n(b_.columns + entries.begin, entries.size(), columns);
      for (std::int64_t j = entries.begin; j < entries.end; ++j)
        *values++ = general::from_sum<T>(ring.add(ring.identity(), ring.multiply(factor, of_b[j])));
    });
  }

  template <bool inserts, class Ring>
  Range accumulate(const Ring ring, std::int64_t row) const {
    using Sum = typename Ring::Sum;
    Sum* sums = sums_.data<Sum>();
    const Sum* of_b = b_.values_as<Sum>();
    [[maybe_unused]] const ColumnSet set = set_;
    return for_each_term(row, [&, columns = b_.columns](std::int64_t i, Range entries) {
      const Sum factor = a_.values_as<Sum>()[i];
      for (std::int64_t j = entries.begin; j < entries.end; ++j) {
        const auto col = static_cast<std::uint32_t>(columns[j]);
        sums[col] = ring.add(sums[col], ring.multiply(factor, of_b[j]));
        if constexpr (inserts) set.insert(col / 64, std::uint64_t{1} << col % 64);
      }
    });
  }

  template <class Ring, class T>
  void fill_densely(const Ring ring, std::int64_t row, std::int32_t* columns, T* values) const {
    using Sum = typename Ring::Sum;
    const bool has_words = factors_.words.offsets != nullptr;
    if (has_words) insert_words(row);
    const Range span = has_words ? accumulate<false>(ring, row) : accumulate<true>(ring, row);
    const ColumnSet set = set_;
    set.drain(span.begin, span.end - 1, [&, sums = sums_.data<Sum>()](std::int64_t first, std::uint64_t bits) {
      do {
        const std::int64_t col = first + std::countr_zero(bits);
        *columns++ = static_cast<std::int32_t>(col);
        *values++ = general::from_sum<T>(std::exchange(sums[col], ring.identity()));
      } while ((bits &= bits - 1) != 0);
    });
  }

  template <class Ring, class T>
  void refill_densely(const Ring ring, std::int64_t row, std::span<const std::int32_t> columns, T* values) const {
    accumulate<false>(ring, row);
    auto* sums = sums_.data<typename Ring::Sum>();
    for (const std::int32_t col : columns) *values++ = general::from_sum<T>(std::exchange(sums[col], ring.identity()));
  }

  /// A key holds a product's column above its entry's place in A's row.
  static std::int32_t column_of(std::uint64_t key) { return static_cast<std::int32_t>(key >> 32); }
  [[nodiscard]] bool starts_column(std::size_t i) const { return i == 0 || column_of(keys_[i] ^ keys_[i - 1]) != 0; }

  /// Sorts the keys of a row's products. Each of B's rows is a sorted run already.
  [[gnu::noinline]] void merge(std::int64_t row) {
    keys_.resize(products(row));
    merged_.resize(keys_.size());
    cursors_.resize(a_.length(row));
    run_ends_.assign(1, 0);
    for_each_term(row, [&](std::int64_t i, Range entries) {
      const std::int64_t place = i - a_.offsets[row];
      std::transform(b_.columns + entries.begin, b_.columns + entries.end, keys_.begin() + run_ends_.back(),
                     [place](std::uint64_t col) { return col << 32 | place; });
      cursors_[place] = entries.begin;
      run_ends_.push_back(run_ends_.back() + entries.size());
    });
    const std::size_t runs = run_ends_.size() - 1;
    for (std::size_t width = 1; width < runs; width *= 2) {
      const auto start = [&](std::size_t run) { return keys_.data() + run_ends_[std::min(run, runs)]; };
      for (std::size_t run = 0; run < runs; run += 2 * width) {
        merge_runs(start(run), start(run + width), start(run + 2 * width), merged_.data() + run_ends_[run]);
      }
      keys_.swap(merged_);
    }
  }

  /// Without a branch on the comparison, which no predictor could learn.
  static void merge_runs(const std::uint64_t* left, const std::uint64_t* middle, const std::uint64_t* end,
                         std::uint64_t* to) {
    const std::uint64_t* right = middle;
    while (left < middle && right < end) {
      const auto is_right = static_cast<int>(*right < *left);
      *to++ = std::min(*left, *right);
      right += is_right;
      left += 1 - is_right;
    }
    std::copy(right, end, std::copy(left, middle, to));
  }

  /// Null `columns` are not written.
  template <class Ring, class T>
  void fill_by_merge(const Ring ring, std::int64_t row, std::int32_t* columns, T* values) {
    using Sum = typename Ring::Sum;
    merge(row);
    const Sum *of_a = a_.values_as<Sum>() + a_.offsets[row], *of_b = b_.values_as<Sum>();
    for (std::size_t i = 0; i < keys_.size();) {
      if (columns != nullptr) *columns++ = column_of(keys_[i]);
      Sum sum = ring.identity();
      do {
        const auto place = static_cast<std::uint32_t>(keys_[i]);
        sum = ring.add(sum, ring.multiply(of_a[place], of_b[cursors_[place]++]));
        ++i;
      } while (i < keys_.size() && !starts_column(i));
      *values++ = general::from_sum<T>(sum);
    }
  }

  const general::Context& context_;
  general::Csr a_, b_;
  const SparseFactors& factors_;
  std::int64_t sum_size_ = size_of(b_.type);

  general::Buffer sums_, words_, flags_;
  ColumnSet set_{};
  bool holds_identities_ = false;

  std::vector<std::uint64_t> keys_, merged_;
  std::vector<std::int64_t> run_ends_, cursors_;
};

}  // namespace spmul::cpu
