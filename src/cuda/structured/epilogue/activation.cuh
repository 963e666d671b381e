// Activations for outputs of 16 bits or fewer. With a short k an epilogue takes as long as the products, so its
// instructions count: these take about ten an element and stay within a third of fp16's last place.
#pragma once

#include "core/structured/epilogue.hpp"
#include "cuda/ptx/math.cuh"

namespace spmul::cuda {

inline constexpr float log2_e = 1.4426950408889634F;

/// 1 / (1 + 2^exponent).
__device__ __forceinline__ float logistic_of_exponent(float exponent) {
  return ptx::reciprocal_approx(1 + ptx::exp2_approx(exponent));
}

/// Either form is max(x, 0) - |x| Q(|x|), where Q is the tail of a distribution. This is within a ninth of fp16's last
/// place, and gives -infinity its limit, 0. The tanh form's own formula would take a reciprocal besides the
/// exponential, and the unit for those is an eighth as fast as the others.
template <Activation::Kind Kind>
__device__ __forceinline__ float fast_gelu(float x) {
  // For each form, a minimax polynomial for 1 + log2 Q, from the first power up.
  constexpr int degree = 7;
  constexpr float tails[2][degree] = {
      {-1.1511725F, -0.45873392F, -0.053591337F, 0.0082642753F, -0.00084790104F, 4.7761932e-05F, -9.2937762e-07F},
      {-1.1526681F, -0.44928685F, -0.071520798F, 0.025698803F, -0.0076729441F, 0.00080247875F, -2.6214682e-05F}};
  const float* tail = tails[Kind == Activation::gelu ? 0 : 1];
  const float a = fminf(fabsf(x), 16);  // The tail is 0 by then, and an infinity would make the product NaN.
  float sum = tail[degree - 1];
#pragma unroll
  for (int i = degree - 2; i >= 0; --i) sum = sum * a + tail[i];
  return ptx::max_keeping_nan(x, 0) - a * ptx::exp2_approx(sum * a - 1);
}

/// Leaves out the activation's scale. core/structured/epilogue.hpp defines each kind.
template <Activation::Kind Kind, int Count>
__device__ __forceinline__ void activate_as(const Activation& activation, float (&values)[Count]) {
  [[maybe_unused]] const float threshold = activation.threshold, upper_bound = activation.upper_bound,
                               slope = activation.slope;
#pragma unroll
  for (float& x : values) {
    if constexpr (Kind == Activation::relu) {
      const float bounded = ptx::min_keeping_nan(x, upper_bound);
      x = x <= threshold ? 0 : bounded;
    }
    if constexpr (Kind == Activation::gelu || Kind == Activation::gelu_tanh) x = fast_gelu<Kind>(x);
    if constexpr (Kind == Activation::silu) x *= logistic_of_exponent(-log2_e * x);
    if constexpr (Kind == Activation::abs) x = fabsf(x);
    if constexpr (Kind == Activation::leaky_relu) x = x < 0 ? slope * x : x;
    if constexpr (Kind == Activation::sigmoid) x = logistic_of_exponent(-log2_e * x);
    if constexpr (Kind == Activation::tanh) x = tanhf(slope * x);
  }
}

/// Branches once for all the values.
template <int Count>
__device__ __forceinline__ void activate_fast(const Activation& activation, float (&values)[Count]) {
  switch (activation.kind) {
    case Activation::identity: break;
    case Activation::relu: activate_as<Activation::relu>(activation, values); break;
    case Activation::gelu: activate_as<Activation::gelu>(activation, values); break;
    case Activation::gelu_tanh: activate_as<Activation::gelu_tanh>(activation, values); break;
    case Activation::silu: activate_as<Activation::silu>(activation, values); break;
    case Activation::abs: activate_as<Activation::abs>(activation, values); break;
    case Activation::leaky_relu: activate_as<Activation::leaky_relu>(activation, values); break;
    case Activation::sigmoid: activate_as<Activation::sigmoid>(activation, values); break;
    case Activation::tanh: activate_as<Activation::tanh>(activation, values); break;
  }
#pragma unroll
  for (float& value : values) value *= activation.scale;
}

}  // namespace spmul::cuda
