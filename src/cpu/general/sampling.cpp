// Products that are computed only at the entries of a pattern: a dot product of two rows for each.
#include <array>

#include "cpu/general/operations.hpp"
#include "cpu/general/pieces.hpp"
#include "cpu/general/targets.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

constexpr int cache_line = 64;

/// Adds a vector's halves until one number is left.
template <class Sum, int bytes, class Vector>
Sum add_lanes(const Vector& sums) {
  if constexpr (bytes == 2 * sizeof(Sum)) {
    return sums[0] + sums[1];
  } else {
    using Half [[gnu::vector_size(bytes / 2)]] = Sum;
    struct Halves {
      Half low, high;
    };
    const auto halves = __builtin_bit_cast(Halves, sums);
    return add_lanes<Sum, bytes / 2>(halves.low + halves.high);
  }
}

/// What is left over by vectors of one size goes to the next smaller.
template <class Sum, int bytes>
Sum dot(const Sum* a, const Sum* b, std::int64_t count) {
  Sum sum{};
  if constexpr (is_complex_value<Sum> || bytes < 16) {
    for (std::int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  } else {
    using Vector [[gnu::vector_size(bytes)]] = Sum;
    using Unaligned [[gnu::vector_size(bytes), gnu::aligned(alignof(Sum)), gnu::may_alias]] = Sum;
    constexpr int lanes = bytes / sizeof(Sum);
    const std::int64_t whole = count & -lanes;
    if (whole > 0) {
      Vector sums{};
      for (std::int64_t i = 0; i < whole; i += lanes) {
        sums += *reinterpret_cast<const Unaligned*>(a + i) * *reinterpret_cast<const Unaligned*>(b + i);
      }
      sum = add_lanes<Sum, bytes>(sums);
    }
    if (whole < count) sum += dot<Sum, bytes / 2>(a + whole, b + whole, count - whole);
  }
  return sum;
}

/// Both factors have contiguous rows of sums.
template <class Sum, int bytes>
void sample_piece(const Sampling<View>& sampling, const Piece& piece) {
  constexpr int lookahead = 8, line_elements = cache_line / sizeof(Sum);
  const auto [pattern, a, b, values] = sampling;
  const auto row_of = [](const View& view, std::int64_t row) {
    return static_cast<const Sum*>(view.data) + row * view.row_stride;
  };
  // The processor follows a longer row by itself.
  const std::int64_t prefetched = std::min<std::int64_t>(b.cols, 8 * line_elements);
  for (std::int64_t row = piece.rows.begin, at = piece.entries.begin; row < piece.rows.end; ++row) {
    for (const std::int64_t end = std::min(pattern.offsets[row + 1], piece.entries.end); at < end; ++at) {
      const Sum* later = row_of(b, pattern.columns[std::min(at + lookahead, pattern.entries - 1)]);
      for (int i = 0; i < prefetched; i += line_elements) __builtin_prefetch(later + i);
      static_cast<Sum*>(values)[at] = dot<Sum, bytes>(row_of(a, row), row_of(b, pattern.columns[at]), a.cols);
    }
  }
}

/// Calls visit(position in a, position in b) for each column that two rows share, in order.
template <class Visit>
void intersect(const std::int32_t* a, Range in_a, const std::int32_t* b, Range in_b, Visit visit) {
  // Beyond this ratio of lengths, searching the longer row costs less than stepping through it.
  constexpr std::int64_t lopsided = 16;
  const bool searches_a = in_a.size() > lopsided * in_b.size(), searches_b = in_b.size() > lopsided * in_a.size();
  for (std::int64_t i = in_a.begin, j = in_b.begin; i < in_a.end && j < in_b.end;) {
    const std::int32_t left = a[i], right = b[j];
    if (left == right) visit(i, j);
    if (searches_a && left < right) {
      i = std::lower_bound(a + i, a + in_a.end, right) - a;
    } else if (searches_b && right < left) {
      j = std::lower_bound(b + j, b + in_b.end, left) - b;
    } else {
      i += left <= right ? 1 : 0;
      j += right <= left ? 1 : 0;
    }
  }
}

template <class Ring>
void sample_entries(const Sampling<Csr>& sampling, const Ring ring, Range entries, std::int64_t* flags) {
  using Sum = typename Ring::Sum;
  const Csr &pattern = sampling.pattern, &a = sampling.a, &b = sampling.b;
  std::int64_t row =
      std::upper_bound(pattern.offsets, pattern.offsets + pattern.rows, entries.begin) - pattern.offsets - 1;
  for (std::int64_t at = entries.begin; at < entries.end; ++at) {
    while (pattern.offsets[row + 1] <= at) ++row;
    const std::int32_t col = pattern.columns[at];
    Sum sum = ring.identity();
    bool has_terms = false;
    intersect(a.columns, {a.offsets[row], a.offsets[row + 1]}, b.columns, {b.offsets[col], b.offsets[col + 1]},
              [&](std::int64_t i, std::int64_t j) {
                sum = ring.add(sum, ring.multiply(a.values_as<Sum>()[i], b.values_as<Sum>()[j]));
                has_terms = true;
              });
    static_cast<Sum*>(sampling.values)[at] = sum;
    if (flags != nullptr) flags[at] = has_terms ? 1 : 0;
  }
}

}  // namespace

void GeneralBackend::sample_dense(const Context& context, const Sampling<View>& sampling,
                                  const Analysis* analysis) const {
  const Type type = sampling.a.type, sum = sum_type(type);
  const std::int64_t entries = sampling.pattern.entries;
  const auto as_sums = [&](const View& view, Buffer& memory) {
    if (view.is_empty() || (type == sum && view.has_contiguous_rows())) return view;
    memory = Buffer(context, view.rows * view.cols, size_of(sum));
    const View packed = row_major_view(memory.data(), sum, view.rows, view.cols);
    combine(context, Combination::cast(view, packed));
    return packed;
  };
  Buffer a, b, sums;
  if (type != sum) sums = Buffer(context, entries, size_of(sum));
  const Sampling<View> packed{sampling.pattern, as_sums(sampling.a, a), as_sums(sampling.b, b),
                              type == sum ? sampling.values : sums.data()};

  using Kernel = void (*)(const Sampling<View>&, const Piece&);
  const Kernel kernel = visit_sum_type(sum, []<class Sum>() {
    return visit_target([]<class Target>() -> Kernel {
      return Target::template run<sample_piece<Sum, Target::vector_bytes>, const Sampling<View>&, const Piece&>;
    });
  });
  const auto& pieces = static_cast<const Pieces&>(*analysis).all();
  const std::int64_t lines = 1 + sampling.a.cols * size_of(sum) / cache_line;
  for_each_range(std::ssize(pieces), entries / std::ssize(pieces) * lines, [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) kernel(packed, pieces[i]);
  });
  if (type == sum) return;
  combine(context, Combination::cast(row_major_view(sums.data(), sum, 1, entries),
                                     row_major_view(sampling.values, type, 1, entries)));
}

void GeneralBackend::sample_sparse(const Context& /*context*/, const Sampling<Csr>& sampling, const Algebra& algebra,
                                   std::int64_t* flags) const {
  const auto mean_length = [](const Csr& matrix) { return matrix.entries / (matrix.rows + 1) + 1; };
  visit_sum_ring(algebra, sampling.a.type, [&]<class Ring>() {
    for_each_range(sampling.pattern.entries, mean_length(sampling.a) + mean_length(sampling.b),
                   [&](Range entries) { sample_entries(sampling, Ring(algebra), entries, flags); });
  });
}

}  // namespace spmul::cpu
