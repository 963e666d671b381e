// How the element types of general sparse matrices relate to one another.
#pragma once

#include "core/element.hpp"

namespace spmul::general {

enum class Kind { boolean, integer, real, complex };

constexpr bool is_signed_integer(Type type) { return type >= Type::int8 && type <= Type::int64; }
constexpr bool is_unsigned_integer(Type type) { return type >= Type::uint8 && type <= Type::uint64; }
constexpr bool is_half(Type type) { return type == Type::fp16 || type == Type::bf16; }

constexpr Kind kind_of(Type type) {
  if (type == Type::boolean) return Kind::boolean;
  if (is_signed_integer(type) || is_unsigned_integer(type)) return Kind::integer;
  return is_complex(type) ? Kind::complex : Kind::real;
}

/// NumPy's casting="same_kind".
constexpr bool is_same_kind_cast(Type from, Type to) {
  return kind_of(from) <= kind_of(to) && !(is_signed_integer(from) && is_unsigned_integer(to));
}

/// The type in which products of `type` are summed. Narrow integers keep the low bits of a 32-bit sum. Bool counts:
/// a row has under 2^31 entries, so the count cannot wrap to zero.
constexpr Type sum_type(Type type) {
  if (is_half(type)) return Type::fp32;
  return size_of(type) < 4 ? Type::uint32 : type;
}

Type promote(Type a, Type b);

/// The type in which to sum factors of `type` for a result of `result`, so that no sum wraps that the result could
/// hold.
Type at_least_as_wide(Type type, Type result);

/// What NumPy makes of an array of `type` and a Python scalar of `kind`.
Type promote_with_scalar(Type type, Kind kind);

}  // namespace spmul::general
