// Vectors to and from memory, with the conversions of core/element.hpp.
#pragma once

namespace spmul::cpu::SPMUL_TARGET {

template <class Vector>
Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <class Vector>
void store(void* destination, Vector vector) {
  std::memcpy(destination, &vector, sizeof(vector));
}

template <class T>
[[gnu::noinline]] void copy_padded(const T* first, std::int64_t step, int count, T* padded, int length) {
  for (int i = 0; i < length; ++i) padded[i] = i < count ? first[i * step] : T{};
}

/// Gives `count` elements that are `step` apart as an array of Length. They are copied to `padded` only if need be.
template <class T, int Length>
const T* contiguous(const T* first, std::int64_t step, int count, T (&padded)[Length]) {
  if (step == 1 && count >= Length) return first;
  copy_padded(first, step, count, padded, Length);
  return padded;
}

/// The values are __builtin_prefetch's hints for the first and second levels.
enum class Cache { first = 3, second = 2 };

/// Asks for what lies `distance` bytes from `base`, which may be outside its array.
template <Cache Into>
void prefetch(const void* base, std::int64_t distance) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + distance;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(Into));
}

inline Words lane_numbers() {
  Words numbers{};
  for (int lane = 0; lane < lanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats as_floats(Words bits) { return reinterpret_cast<Floats>(bits); }
inline Words as_words(Floats values) { return reinterpret_cast<Words>(values); }
inline Floats to_floats(Words integers) { return __builtin_convertvector(reinterpret_cast<Ints>(integers), Floats); }
inline Words to_words(Floats values) { return reinterpret_cast<Words>(__builtin_convertvector(values, Ints)); }

/// Both let a NaN in `x` through.
inline Floats at_least(Floats x, float bound) { return x < bound ? splat(bound) : x; }
inline Floats at_most(Floats x, float bound) { return x > bound ? splat(bound) : x; }

[[gnu::always_inline]] inline void transpose(Words (&square)[lanes]) {
  // First transpose each 4 x 4 square in place, and then swap the squares.
#pragma GCC unroll 4
  for (Words* row = square; row < square + lanes; row += 4) {
    const Words low_01 = interleave_low(row[0], row[1]), high_01 = interleave_high(row[0], row[1]);
    const Words low_23 = interleave_low(row[2], row[3]), high_23 = interleave_high(row[2], row[3]);
    row[0] = interleave_low_pairs(low_01, low_23);
    row[1] = interleave_high_pairs(low_01, low_23);
    row[2] = interleave_low_pairs(high_01, high_23);
    row[3] = interleave_high_pairs(high_01, high_23);
  }
#pragma GCC unroll 2
  for (int distance = 4; distance < lanes; distance *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; ++i) {
      const int r = i / distance * 2 * distance + i % distance;
      const Words a = square[r], b = square[r + distance];
      square[r] = even_quads(a, b);
      square[r + distance] = odd_quads(a, b);
    }
  }
}

/// At 1.5 * 2^23 a float's last place is 1. So adding this rounds a small number, and leaves it in the sum's low bits.
inline constexpr float rounder = 0x1.8p23F;

/// Does no arithmetic on subnormal floats, which is slow on Intel's cores.
template <class T>
Floats decode(Words bits) {
  constexpr int dropped = 23 - T::fraction_bits;
  constexpr float subnormal_step = 1.0F / (1 << (T::exponent_bias - 1 + T::fraction_bits));
  const Words magnitude = bits & T::magnitude_mask;
  const auto order = reinterpret_cast<Ints>(magnitude);
  Words value = (magnitude << dropped) + ((127 - T::exponent_bias) << 23);
  value = order < (1 << T::fraction_bits) ? as_words(to_floats(magnitude) * subnormal_step) : value;
  value = order > int{T::largest_finite} ? value | 0x7F800000 : value;
  return as_floats(value | (bits ^ magnitude) << (32 - T::width));
}

template <class T>
Floats load_floats(const T* source) {
  if constexpr (std::is_same_v<T, float>) {
    return load<Floats>(source);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return to_floats(load_extended(source));
  } else if constexpr (std::is_same_v<T, Bf16>) {
    return load_bf16(&source->bits);
  } else if constexpr (std::is_same_v<T, Fp16> && has_fp16_instructions) {
    return load_fp16(source);
  } else {
    return decode<T>(load_extended(&source->bits));
  }
}

template <class T>
void store_floats(T* destination, Floats values) {
  const Ints is_number = values == values;  // NOLINT(misc-redundant-expression)
  if constexpr (std::is_same_v<T, float>) {
    store(destination, values);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    const Words rounded = as_words(at_most(at_least(values, -128), 127) + rounder);
    store_narrowed(reinterpret_cast<std::uint8_t*>(destination), is_number ? rounded : 0);
  } else if constexpr (std::is_same_v<T, Bf16>) {
    const Words bits = as_words(values), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    store_narrowed(&destination->bits, is_number ? rounded : Bf16::magnitude_mask);
  } else if constexpr (std::is_same_v<T, Fp16> && has_fp16_instructions) {
    store_fp16(destination, values);
  } else {
    for (int lane = 0; lane < lanes; ++lane) destination[lane] = T(values[lane]);
  }
}

}  // namespace spmul::cpu::SPMUL_TARGET
