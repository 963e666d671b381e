// Casts and scalings of dense elements, in any mix of types.
#include <array>
#include <cstring>

#include "cpu/general/operations.hpp"
#include "cpu/general/ranges.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

void copy_rows(const View& from, const View& to) {
  const int size = size_of(to.type);
  for_each_run(to, [&](std::int64_t row, Range cols) {
    std::memmove(to.address(0, row, cols.begin), from.address(0, row, cols.begin), cols.size() * size);
  });
}

/// Calls `function.template operator()<type>()`, so that a loop over elements does not ask for their type each time.
template <Type first = Type::boolean, class Function>
void with_constant(Type type, const Function& function) {
  if constexpr (!is_fp8(first)) {
    if (type == first) return function.template operator()<first>();
  }
  if constexpr (first != Type::complex128) with_constant<Type{static_cast<spmul_type>(first) + 1}>(type, function);
}

template <class Wide>
constexpr Kind wide_kind = is_complex_value<Wide>     ? Kind::complex
                           : std::is_integral_v<Wide> ? Kind::integer
                                                      : Kind::real;

/// Passes some elements of a row through Wide, the widest type of `to`'s kind. So each type needs a loop to load and a
/// loop to store, and not one for every other type.
template <class Wide>
[[gnu::flatten]] void cast_run(const View from, const View to, std::int64_t row, Range cols) {
  std::array<Wide, 256> wide;
  for (std::int64_t first = cols.begin; first < cols.end; first += std::ssize(wide)) {
    const std::int64_t count = std::min(std::ssize(wide), cols.end - first);
    with_constant(from.type, [&]<Type type>() {
      if constexpr (kind_of(type) <= wide_kind<Wide>) {
        for (int i = 0; i < count; ++i) wide[i] = load_wide<Wide>(from.data, type, from.offset(0, row, first + i));
      }
    });
    with_constant(to.type, [&]<Type type>() {
      if constexpr (std::max(kind_of(type), Kind::integer) == wide_kind<Wide>) {
        for (int i = 0; i < count; ++i) store_wide(to.data, type, to.offset(0, row, first + i), wide[i]);
      }
    });
  }
}

/// The same work, turned so that the rows are the long runs in memory.
Combination by_runs(Combination c) {
  if (c.out.cols > 1 && (c.out.has_contiguous_rows() || c.out.rows == 1)) return c;
  for (View* view : {&c.out, &c.p, &c.c}) *view = view->transposed();
  return c;
}

}  // namespace

void GeneralBackend::combine(const Context& /*context*/, const Combination& combination) const {
  const Combination turned = by_runs(combination);
  if (turned.is_copy_of_rows()) return copy_rows(turned.p, turned.out);
  if (turned.is_plain() && turned.p.type == turned.type && !turned.conjugate_p) {
    return visit_wide_type(turned.out.type, [&]<class Wide>() {
      for_each_run(turned.out, [&](std::int64_t row, Range cols) { cast_run<Wide>(turned.p, turned.out, row, cols); });
    });
  }
  visit_wide_type(turned.type, [&]<class Wide>() {
    for_each_run(turned.out, [&](std::int64_t row, Range cols) {
      const Combination local = turned;  // Its types and factors then stay in registers.
      for (std::int64_t col = cols.begin; col < cols.end; ++col) local.apply<Wide>(row, col);
    });
  });
}

}  // namespace spmul::cpu
