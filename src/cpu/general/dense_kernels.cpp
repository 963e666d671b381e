#include "cpu/general/dense_kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/general/value.hpp"
#include "cpu/general/targets.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

constexpr int narrowest_vector = 16, cache_line = 64;

/// In entries: far enough ahead to cover a trip to the shared cache.
constexpr int lookahead = 8;

/// Two multiply-add units with a latency of four cycles need eight independent sums.
constexpr int most_accumulators = 8;

template <class Sum>
struct PartOf {
  using Type = Sum;
};
template <class Real>
struct PartOf<Complex<Real>> {
  using Type = Real;
};

/// A vector of sums. Complex ones keep a.real * b and a.imag * b apart, so that the loop needs no shuffle.
template <class Sum, int bytes>
struct Accumulator {
  using Part = typename PartOf<Sum>::Type;
  using Vector [[gnu::vector_size(bytes)]] = Part;
  using Unaligned [[gnu::vector_size(bytes), gnu::aligned(alignof(Part)), gnu::may_alias]] = Part;

  Vector by_real{}, by_imag{};

  void add(const Sum& a, const Sum* b) {
    const Vector loaded = *reinterpret_cast<const Unaligned*>(b);
    if constexpr (is_complex_value<Sum>) {
      by_real += a.real * loaded;
      by_imag += a.imag * loaded;
    } else {
      by_real += a * loaded;
    }
  }

  void store(Sum* to) const {
    *reinterpret_cast<Unaligned*>(to) = by_real;
    if constexpr (is_complex_value<Sum>) {
      std::array<Sum, bytes / sizeof(Sum)> turned;
      *reinterpret_cast<Unaligned*>(turned.data()) = by_imag;
      for (const Sum& each : turned) *to++ += Sum{-each.imag, each.real};
    }
  }
};

/// Each row's sums stay in `count` vectors. The last one ends at the panel's edge, and so may overlap the one before.
template <class Sum, int bytes, int count>
void multiply_panel(const PanelProduct& product) {
  constexpr int lanes = bytes / sizeof(Sum), line_elements = cache_line / sizeof(Sum);
  const PanelProduct p = product;
  const auto *values = static_cast<const Sum*>(p.values), *b = static_cast<const Sum*>(p.b);
  const auto place = [last = p.width - lanes](int vector) { return vector + 1 < count ? vector * lanes : last; };
  const std::int64_t prefetch_end = p.is_b_far ? p.offsets[p.rows] - p.offsets[0] - lookahead : 0;
  for (std::int64_t row = 0, at = 0; row < p.rows; ++row) {
    std::array<Accumulator<Sum, bytes>, count> sums;
    for (const std::int64_t end = p.offsets[row + 1] - p.offsets[0]; at < end; ++at) {
      if (at < prefetch_end) {
        const Sum* later = b + p.columns[at + lookahead] * p.b_stride;
        for (int i = 0; i < count * lanes; i += line_elements) __builtin_prefetch(later + i);
        __builtin_prefetch(later + p.width - 1);
      }
      const Sum* from = b + p.columns[at] * p.b_stride;
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) sums[i].add(values[at], from + place(i));
    }
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) sums[i].store(static_cast<Sum*>(p.sums) + row * p.sum_stride + place(i));
  }
}

/// A row's entries go in groups of four. Most rows are short, and a loop over the odd ones would end at a branch that
/// is often mispredicted. So the last group ends with the row, and masks the entries that it borrows from before.
template <class Sum>
class GroupedDot {
 public:
  static constexpr int group = 4;

  /// `end` is at least `group`.
  static Sum of(const std::int32_t* columns, const Sum* values, const Sum* x, std::int64_t begin, std::int64_t end) {
    const auto products = [&](std::int64_t at) {
      return *reinterpret_cast<const typename Sums::Unaligned*>(values + at) * gather(columns + at, x);
    };
    const auto masked = [&](int place) {
      const auto mask = *reinterpret_cast<const typename Masks::Unaligned*>(&keep_last[end - begin + place]);
      return reinterpret_cast<Vector>(reinterpret_cast<typename Masks::Vector>(products(end - group + place)) & mask);
    };
    Vector low{}, high{};  // A group of 8-byte sums takes two vectors.
    for (; begin + group < end; begin += group) {
      low += products(begin);
      if constexpr (lanes < group) high += products(begin + lanes);
    }
    low += masked(0);
    if constexpr (lanes < group) {
      low += high + masked(lanes);
    } else {
      low += Vector{low[2], low[3], low[2], low[3]};
    }
    return low[0] + low[1];
  }

 private:
  static constexpr int lanes = narrowest_vector / sizeof(Sum);
  using Bits = std::conditional_t<sizeof(Sum) == 4, std::int32_t, std::int64_t>;
  using Masks = Accumulator<Bits, narrowest_vector>;
  using Sums = Accumulator<Sum, narrowest_vector>;
  using Vector = typename Sums::Vector;

  alignas(cache_line) static constexpr std::array<Bits, 2 * group> keep_last{0, 0, 0, 0, -1, -1, -1, -1};

  /// Gather instructions are no faster than this on most processors, and far slower on some. Loads are the scarce
  /// resource, so the columns come two at a time.
  static Vector gather(const std::int32_t* columns, const Sum* x) {
    static_assert(std::endian::native == std::endian::little);
    const auto pair_at = [&](int place) {
      std::uint64_t pair = 0;
      std::memcpy(&pair, columns + place, sizeof(pair));
      return pair;
    };
    const std::uint64_t first = pair_at(0);
    if constexpr (lanes == 2) {
      return Vector{x[first & UINT32_MAX], x[first >> 32]};
    } else {
      const std::uint64_t second = pair_at(2);
      return Vector{x[first & UINT32_MAX], x[first >> 32], x[second & UINT32_MAX], x[second >> 32]};
    }
  }
};

template <class Sum>
void multiply_column(const PanelProduct& product) {
  const PanelProduct p = product;
  const auto *values = static_cast<const Sum*>(p.values), *x = static_cast<const Sum*>(p.b);
  const std::int64_t first = p.offsets[0];
  for (std::int64_t row = 0, begin = 0; row < p.rows; ++row) {
    const std::int64_t end = p.offsets[row + 1] - first;
    Sum sum{};
    if constexpr (!is_complex_value<Sum>) {
      if (end >= GroupedDot<Sum>::group) [[likely]] {
        sum = GroupedDot<Sum>::of(p.columns, values, x, std::exchange(begin, end), end);
      }
    }
    for (; begin < end; ++begin) sum += values[begin] * x[p.columns[begin]];
    static_cast<Sum*>(p.sums)[row * p.sum_stride] = sum;
  }
}

/// For a minimum or a maximum. The compiler makes a vector loop for each of the ring's cases.
template <class Ring>
void reduce_panel(const PanelProduct& product) {
  using Sum = typename Ring::Sum;
  const PanelProduct p = product;
  const Ring ring(p.algebra);
  const auto *values = static_cast<const Sum*>(p.values), *b = static_cast<const Sum*>(p.b);
  const std::int64_t prefetch_end = p.is_b_far ? p.offsets[p.rows] - p.offsets[0] - lookahead : 0;
  for (std::int64_t row = 0, at = 0; row < p.rows; ++row) {
    Sum* __restrict sums = static_cast<Sum*>(p.sums) + row * p.sum_stride;
    std::fill_n(sums, p.width, ring.identity());
    for (const std::int64_t end = p.offsets[row + 1] - p.offsets[0]; at < end; ++at) {
      if (at < prefetch_end) {
        const Sum* later = b + p.columns[at + lookahead] * p.b_stride;
        for (std::int64_t i = 0; i < p.width; i += cache_line / sizeof(Sum)) __builtin_prefetch(later + i);
      }
      const Sum value = values[at], *from = b + p.columns[at] * p.b_stride;
      for (std::int64_t i = 0; i < p.width; ++i) sums[i] = ring.add(sums[i], ring.multiply(value, from[i]));
    }
  }
}

template <class Sum>
constexpr int most_vectors = most_accumulators / (is_complex_value<Sum> ? 2 : 1);

/// The widest vectors that fit, and as few as cover the width.
template <class Target, class Sum, int bytes = Target::vector_bytes, int count = 1>
PanelKernel choose_kernel(int width_bytes) {
  if constexpr (count == 1 && bytes > narrowest_vector) {
    if (width_bytes < bytes) return choose_kernel<Target, Sum, bytes / 2>(width_bytes);
  }
  if constexpr (count < (bytes == Target::vector_bytes ? most_vectors<Sum> : 2)) {
    if (width_bytes > count * bytes) return choose_kernel<Target, Sum, bytes, count + 1>(width_bytes);
  }
  return Target::template run<multiply_panel<Sum, bytes, count>, const PanelProduct&>;
}

template <class Function>
auto visit_target_and_sum(Type sum, Function function) {
  return visit_sum_type(sum, [&]<class Sum>() {
    return visit_target([&]<class Target>() { return function.template operator()<Target, Sum>(); });
  });
}

}  // namespace

int widest_panel(Type sum) {
  return visit_target_and_sum(
      sum, [&]<class Target, class Sum>() { return most_vectors<Sum> * Target::vector_bytes / size_of(sum); });
}

int padded_width(Type sum, std::int64_t width) {
  return width == 1 ? 1 : std::max(static_cast<int>(width), narrowest_vector / size_of(sum));
}

PanelKernel panel_kernel(Type sum, int width, const Algebra& algebra) {
  if (!algebra.is_arithmetic()) {
    return visit_extremum(sum, []<class Ring>() {
      return visit_target(
          []<class Target>() -> PanelKernel { return Target::template run<reduce_panel<Ring>, const PanelProduct&>; });
    });
  }
  return visit_target_and_sum(sum, [&]<class Target, class Sum>() -> PanelKernel {
    if (width == 1) return Target::template run<multiply_column<Sum>, const PanelProduct&>;
    return choose_kernel<Target, Sum>(width * size_of(sum));
  });
}

}  // namespace spmul::cpu
