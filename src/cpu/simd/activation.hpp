// The activations of core/structured/epilogue.hpp on vectors, to within a few units of fp32's last place.
#pragma once

#include "cpu/simd/elements.hpp"

namespace spmul::cpu::SPMUL_TARGET {

/// Horner's rule, from the highest power down.
template <class... Rest>
Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(rest))), ...);
  return sum;
}

inline Floats magnitude_of(Floats x) { return as_floats(as_words(x) & 0x7FFFFFFF); }

/// exp(x) = 2^power * (1 + excess)
struct Exponential {
  Ints power;
  Floats excess;

  explicit Exponential(Floats x) {
    const Floats shifted = multiply_add(x, splat(1.44269504F), splat(rounder)), whole = shifted - rounder;
    // r = x - whole * ln 2. The constant is in two parts, so that the product with the first is exact.
    const Floats r = multiply_add(whole, splat(2.12194440e-4F), multiply_add(whole, splat(-0.693359375F), x));
    power = reinterpret_cast<Ints>(as_words(shifted) - as_words(splat(rounder)));
    excess = multiply_add(r * r, polynomial(r, 1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F), r);
  }
};

inline Floats two_to(Ints power) { return as_floats((reinterpret_cast<Words>(power) + 127) << 23); }

/// Beyond -105 and 89, the result in fp32 is 0 or infinity.
inline Floats exp(Floats x) {
  const Exponential e(at_most(at_least(x, -105), 89));
  const Ints half = e.power >> 1;  // Two factors reach both 0 and infinity.
  return (1 + e.excess) * two_to(half) * two_to(e.power - half);
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

/// Built on exp(2x) - 1 with no cancellation, so small arguments keep their precision. From 10 on it rounds to 1.
inline Floats tanh(Floats x) {
  const Exponential e(2 * at_most(magnitude_of(x), 10));
  const Floats growth = multiply_add(two_to(e.power), e.excess, two_to(e.power) - 1);
  return as_floats(as_words(growth / (growth + 2)) | (as_words(x) & 0x80000000));
}

/// erfc(z) exp(z^2) / t is smooth in t = 2 / (2 + z); this interpolates it at Chebyshev points, for z up to 10.5.
inline Floats erfc(Floats x) {
  const Floats z = magnitude_of(x), t = 2 / (2 + z);
  const Floats tail = exp(-z * z) * t *
                      polynomial(t - 0.5F, -0.060012806F, 0.049114283F, 0.09536269F, -0.1031574F, -0.17185332F,
                                 0.14575005F, 0.5589383F, 0.68716085F, 0.51079136F);
  return x < 0 ? 2 - tail : tail;
}

inline Floats activate(const Activation& activation, Floats x) {
  Floats y = x;
  switch (activation.kind) {
    case Activation::identity: break;
    case Activation::relu: y = x <= activation.threshold ? Floats{} : at_most(x, activation.upper_bound); break;
    case Activation::gelu: y = x / 2 * erfc(x * -0.70710678F); break;
    case Activation::gelu_tanh: y = x * sigmoid(1.59576912F * x * (1 + 0.044715F * x * x)); break;
    case Activation::silu: y = x * sigmoid(x); break;
    case Activation::abs: y = magnitude_of(x); break;
    case Activation::leaky_relu: y = x < 0 ? activation.slope * x : x; break;
    case Activation::sigmoid: y = sigmoid(x); break;
    case Activation::tanh: y = tanh(activation.slope * x); break;
  }
  return activation.scale * y;
}

}  // namespace spmul::cpu::SPMUL_TARGET
