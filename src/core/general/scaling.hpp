// alpha * P + beta * C, for host and device code.
#pragma once

#include "core/general/value.hpp"
#include "core/view.hpp"

namespace spmul::general {

/// A number in the form that each kind of arithmetic needs.
struct Factor {
  std::uint64_t integer = 0;
  double real = 0, imag = 0;

  static constexpr Factor one() { return {1, 1, 0}; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_zero() const { return real == 0 && imag == 0; }
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_one() const { return real == 1 && imag == 0; }

  template <class Sum>
  [[nodiscard]] SPMUL_HOST_DEVICE Sum as() const {
    if constexpr (is_complex_value<Sum>)
      return {static_cast<decltype(Sum::real)>(real), static_cast<decltype(Sum::real)>(imag)};
    else if constexpr (std::is_integral_v<Sum>)
      return static_cast<Sum>(integer);
    else
      return static_cast<Sum>(real);
  }

  /// Writes it as element `index` of an array of any type, leaving out an imaginary part.
  SPMUL_HOST_DEVICE void store(void* data, Type type, std::int64_t index) const {
    if (kind_of(type) <= Kind::integer)
      store_wide(data, type, index, integer);
    else
      store_wide(data, type, index, real);
  }

  /// One leaves a value alone: the complex formula would turn an infinity into NaN.
  template <class Sum>
  [[nodiscard]] SPMUL_HOST_DEVICE Sum times(Sum value) const {
    return is_complex_value<Sum> && is_one() ? value : as<Sum>() * value;
  }
};

/// What becomes of a product P. `c` is present only if beta is not zero; it has `out`'s shape, and may be `out`.
struct Scaling {
  View out;
  Factor alpha = Factor::one(), beta{};
  View c{};

  /// Whether out is simply P.
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_plain() const { return alpha.is_one() && !c.is_present(); }

  /// Finishes one element, where `out` and `c` both hold T.
  template <class T>
  SPMUL_HOST_DEVICE void store(std::int64_t row, std::int64_t col, SumOf<T> product) const {
    SumOf<T> sum = alpha.times(product);
    if (c.is_present()) sum += beta.times(to_sum(c.at<T>(0, row, col)));
    out.at<T>(0, row, col) = from_sum<T>(sum);
  }
};

/// The scaling of a P that lies in memory, with any mix of types. With the default factors it is a cast.
struct Combination : Scaling {
  View p;
  Type type{};  ///< Of the arithmetic. Its kind is no lower than p's and c's, and no higher than out's.
  bool conjugate_p = false, conjugate_c = false;

  static Combination cast(const View& from, const View& to, bool conjugate = false) {
    return {{to}, from, from.type, conjugate};
  }

  /// Bool is left out, since a cast turns any true byte into 1.
  [[nodiscard]] bool is_copy_of_rows() const {
    return is_plain() && p.type == type && out.type == type && type != Type::boolean && !conjugate_p &&
           p.has_contiguous_rows() && out.has_contiguous_rows();
  }

  /// Wide is what visit_wide_type gives for `type`.
  template <class Wide>
  SPMUL_HOST_DEVICE void apply(std::int64_t row, std::int64_t col) const {
    Wide sum = alpha.times(load<Wide>(p, conjugate_p, row, col));
    if (c.is_present()) sum += beta.times(load<Wide>(c, conjugate_c, row, col));
    const std::int64_t index = out.offset(0, row, col);
    if constexpr (std::is_integral_v<Wide>) {
      const int unused_bits = 64 - 8 * size_of(type);
      if (type == Type::boolean)
        sum = sum != 0;
      else if (is_signed_integer(type))
        sum = static_cast<std::int64_t>(sum << unused_bits) >> unused_bits;
      else
        sum = sum << unused_bits >> unused_bits;
      if (kind_of(out.type) > Kind::integer) {
        const auto with_sign = static_cast<double>(static_cast<std::int64_t>(sum));
        return store_wide(out.data, out.type, index, is_signed_integer(type) ? with_sign : static_cast<double>(sum));
      }
    }
    store_wide(out.data, out.type, index, sum);
  }

 private:
  template <class Wide>
  SPMUL_HOST_DEVICE static Wide load(const View& view, bool conjugate, std::int64_t row, std::int64_t col) {
    auto value = load_wide<Wide>(view.data, view.type, view.offset(0, row, col));
    if constexpr (is_complex_value<Wide>) value.imag = conjugate ? -value.imag : value.imag;
    return value;
  }
};

/// Calls `function.template operator()<Wide>()` with the widest C++ type of `type`'s kind.
template <class Function>
decltype(auto) visit_wide_type(Type type, Function&& function) {
  switch (kind_of(type)) {
    case Kind::complex: return function.template operator()<Complex<double>>();
    case Kind::real: return function.template operator()<double>();
    default: return function.template operator()<std::uint64_t>();
  }
}

/// A row-major view of `data`.
inline View row_major_view(const void* data, Type type, std::int64_t rows, std::int64_t cols) {
  return {const_cast<void*>(data), type, 1, rows, cols, 0, rows > 1 ? cols : 0, cols > 1 ? 1 : 0};
}

}  // namespace spmul::general
