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

/// max(x, 0) - |x| Q(|x|), where log2 of the normal tail Q is a minimax polynomial: within 1.5e-4 of the result for
/// |x| < 3.5, and 3e-5 absolute everywhere.
__device__ __forceinline__ float fast_gelu(float x) {
  const float a = fminf(fabsf(x), 16);  // The tail is 0 by then, and an infinity would make the product NaN.
  const float log2_tail =
      -1 + a * (-1.1491655F + a * (-0.46487313F + a * (-0.047457557F + a * (0.0055603189F + a * -0.00029084589F))));
  return ptx::max_keeping_nan(x, 0) - a * ptx::exp2_approx(log2_tail);
}

/// Leaves out the activation's scale. core/structured/epilogue.hpp defines each kind, and explains the constants.
template <Activation::Kind Kind, int Count>
__device__ __forceinline__ void activate_as(const Activation& activation, float (&values)[Count]) {
  [[maybe_unused]] constexpr float linear = -1.5957691216057308F * log2_e, cubic = 0.044715F * linear;
  [[maybe_unused]] const float threshold = activation.threshold, upper_bound = activation.upper_bound,
                               slope = activation.slope;
#pragma unroll
  for (float& x : values) {
    if constexpr (Kind == Activation::relu) {
      const float bounded = ptx::min_keeping_nan(x, upper_bound);
      x = x <= threshold ? 0 : bounded;
    }
    if constexpr (Kind == Activation::gelu) x = fast_gelu(x);
    if constexpr (Kind == Activation::gelu_tanh) x *= logistic_of_exponent(x * (linear + cubic * (x * x)));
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
