// How a product adds and multiplies, for host and device code. A kernel takes a Ring, which is one of the two below.
#pragma once

#include <limits>

#include "core/general/scaling.hpp"
#include "spmul/general.hpp"

namespace spmul::general {

/// A semiring as a value, with the range in which it saturates integers.
struct Algebra {
  Semiring semiring = Semiring::plus_times;
  std::int64_t lowest = 0;
  std::uint64_t highest = 0;

  /// For a result of `type`.
  static Algebra of(Semiring semiring, Type type) {
    if (kind_of(type) != Kind::integer) return {semiring, 0, 1};
    const std::uint64_t highest = UINT64_MAX >> (64 - 8 * size_of(type) + (is_signed_integer(type) ? 1 : 0));
    return {semiring, is_signed_integer(type) ? static_cast<std::int64_t>(~highest) : 0, highest};
  }

  [[nodiscard]] SPMUL_HOST_DEVICE bool is_arithmetic() const { return semiring == Semiring::plus_times; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool takes_max() const {
    return semiring == Semiring::max_plus || semiring == Semiring::max_times;
  }
  [[nodiscard]] SPMUL_HOST_DEVICE bool multiplies() const {
    return semiring != Semiring::min_plus && semiring != Semiring::max_plus;
  }

  /// What an empty sum holds.
  [[nodiscard]] SPMUL_HOST_DEVICE Factor identity() const {
    if (is_arithmetic()) return {};
    return takes_max() ? Factor{static_cast<std::uint64_t>(lowest), -infinity} : Factor{highest, infinity};
  }

 private:
  static constexpr double infinity = std::numeric_limits<double>::infinity();
};

/// Plus and times.
template <class T>
struct Arithmetic {
  using Element = T;
  using Sum = SumOf<T>;
  static constexpr bool is_arithmetic = true;

  Arithmetic() = default;
  SPMUL_HOST_DEVICE explicit Arithmetic(const Algebra& /*algebra*/) {}

  [[nodiscard]] SPMUL_HOST_DEVICE Sum identity() const { return {}; }
  [[nodiscard]] SPMUL_HOST_DEVICE Sum add(Sum a, Sum b) const { return a + b; }
  [[nodiscard]] SPMUL_HOST_DEVICE Sum multiply(Sum a, Sum b) const { return a * b; }
};

/// The minimum or maximum of sums or products. Memory bounds the kernels, so one instance chooses among the four as it
/// runs.
template <class T>
class Extremum {
 public:
  using Element = T;
  using Sum = T;
  static constexpr bool is_arithmetic = false;

  SPMUL_HOST_DEVICE explicit Extremum(const Algebra& algebra)
      : takes_max_(algebra.takes_max()),
        multiplies_(algebra.multiplies()),
        identity_(algebra.identity().as<T>()),
        lowest_(static_cast<T>(algebra.lowest)),
        highest_(static_cast<T>(algebra.highest)) {}

  [[nodiscard]] SPMUL_HOST_DEVICE T identity() const { return identity_; }

  /// NaN, which differs from itself, wins.
  [[nodiscard]] SPMUL_HOST_DEVICE T add(T a, T b) const {
    const bool is_better = takes_max_ ? b > a : b < a, is_nan = b != b;  // NOLINT(misc-redundant-expression)
    return is_better || is_nan ? b : a;
  }

  [[nodiscard]] SPMUL_HOST_DEVICE T multiply(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      // A path that does not exist stays so, even after an edge of negative length.
      if (!multiplies_ && identity_ != 0 && (a == identity_ || b == identity_)) return identity_;
      using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
      const Wide exact = multiplies_ ? Wide{a} * b : Wide{a} + b;
      return exact < lowest_ ? lowest_ : exact > highest_ ? highest_ : static_cast<T>(exact);
    } else {
      return multiplies_ ? a * b : a + b;
    }
  }

 private:
  bool takes_max_, multiplies_;
  T identity_, lowest_, highest_;
};

/// Calls `function.template operator()<Ring>()` for fp32, fp64, int64 or uint64. Other types are widened to those.
template <class Function>
decltype(auto) visit_extremum(Type type, Function&& function) {
  switch (type) {
    case Type::int64: return function.template operator()<Extremum<std::int64_t>>();
    case Type::uint64: return function.template operator()<Extremum<std::uint64_t>>();
    case Type::fp64: return function.template operator()<Extremum<double>>();
    default: return function.template operator()<Extremum<float>>();
  }
}

/// Calls `function.template operator()<Ring>()` with the Ring for elements of `type`.
template <class Function>
decltype(auto) visit_ring(const Algebra& algebra, Type type, Function&& function) {
  if (!algebra.is_arithmetic()) return visit_extremum(type, function);
  return visit_element_type(type, [&]<class T>() { return function.template operator()<Arithmetic<T>>(); });
}

/// The same for a type that is its own sum_type.
template <class Function>
decltype(auto) visit_sum_ring(const Algebra& algebra, Type type, Function&& function) {
  if (!algebra.is_arithmetic()) return visit_extremum(type, function);
  return visit_sum_type(type, [&]<class Sum>() { return function.template operator()<Arithmetic<Sum>>(); });
}

}  // namespace spmul::general
