// Activations for outputs of 16 bits or fewer. An epilogue does not overlap the tensor cores' work, so its instructions
// count: these take about ten an element and stay within a third of fp16's last place.
#pragma once

#include "core/epilogue.hpp"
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
  const float a = fminf(fabsf(x), 16);
  const float log2_tail =
      -1 + a * (-1.1491655F + a * (-0.46487313F + a * (-0.047457557F + a * (0.0055603189F + a * -0.00029084589F))));
  return ptx::max_keeping_nan(x, 0) - a * ptx::exp2_approx(log2_tail);
}

/// Branches once for all the values.
template <int Count>
__device__ __forceinline__ void activate_fast(const Activation& activation, float (&values)[Count]) {
  const auto each = [&](auto function) {
#pragma unroll
    for (float& value : values) value = function(value);
  };
  switch (activation.kind) {
    case Activation::identity: break;
    case Activation::relu:
      each([&](float x) { return x <= activation.threshold ? 0 : ptx::min_keeping_nan(x, activation.upper_bound); });
      break;
    case Activation::gelu: each([](float x) { return fast_gelu(x); }); break;
    case Activation::gelu_tanh:
      each([](float x) {
        constexpr float linear = -1.5957691216057308F * log2_e, cubic = 0.044715F * linear;
        return x * logistic_of_exponent(x * (linear + cubic * (x * x)));
      });
      break;
    case Activation::silu: each([](float x) { return x * logistic_of_exponent(-log2_e * x); }); break;
    case Activation::abs: each([](float x) { return fabsf(x); }); break;
    case Activation::leaky_relu: each([&](float x) { return x < 0 ? activation.slope * x : x; }); break;
    case Activation::sigmoid: each([](float x) { return logistic_of_exponent(-log2_e * x); }); break;
    case Activation::tanh: each([&](float x) { return tanhf(activation.slope * x); }); break;
  }
  if (activation.scale != 1) each([&](float x) { return activation.scale * x; });
}

}  // namespace spmul::cuda
