#include "core/general/types.hpp"

#include <algorithm>

namespace spmul::general {
namespace {

Type promote_integers(Type a, Type b) {
  if (is_signed_integer(a) == is_signed_integer(b)) return size_of(a) >= size_of(b) ? a : b;
  if (is_signed_integer(b)) std::swap(a, b);
  if (size_of(a) > size_of(b)) return a;
  switch (b) {
    case Type::uint8: return Type::int16;
    case Type::uint16: return Type::int32;
    case Type::uint32: return Type::int64;
    default: return Type::fp64;
  }
}

/// The size of the narrowest IEEE type that NumPy trusts with a value of `type`, or with each part of one.
int real_size(Type type) {
  if (type == Type::bf16) return 4;
  if (is_complex(type)) return size_of(type) / 2;
  return kind_of(type) == Kind::real ? size_of(type) : std::min(8, 2 * size_of(type));
}

}  // namespace

Type promote(Type a, Type b) {
  if (a == b) return a;
  if (kind_of(a) < kind_of(b)) std::swap(a, b);
  if (kind_of(a) == Kind::integer) return b == Type::boolean ? a : promote_integers(a, b);
  const int size = std::max(real_size(a), real_size(b));
  if (is_complex(a)) return size == 8 ? Type::complex128 : Type::complex64;
  if (size == 2) return Type::fp16;
  return size == 8 ? Type::fp64 : Type::fp32;
}

Type at_least_as_wide(Type type, Type result) {
  if (is_complex(result) && !is_complex(type)) result = result == Type::complex64 ? Type::fp32 : Type::fp64;
  const Type wider = promote(type, result);
  return kind_of(wider) <= kind_of(result) && is_same_kind_cast(wider, result) ? wider : type;
}

Type promote_with_scalar(Type type, Kind kind) {
  if (kind <= kind_of(type)) return type;
  if (kind == Kind::integer) return Type::int64;
  if (kind == Kind::real) return Type::fp64;
  return kind_of(type) == Kind::real ? promote(type, Type::complex64) : Type::complex128;
}

}  // namespace spmul::general
