// What happens to a sum on its way to the output, for every back end.
#pragma once

#include <cmath>

#include "core/view.hpp"

namespace spmul {

/// Defines each activation, as exactly as Real allows. NaN passes through all of them. GELU's constants are
/// 1 / sqrt(2), and for its tanh form 2 sqrt(2 / pi), since (1 + tanh(z)) / 2 is sigmoid(2z).
template <class Real>
SPMUL_HOST_DEVICE Real activate(const Activation& activation, Real x) {
  const auto sigmoid = [](Real z) { return 1 / (1 + std::exp(-z)); };
  Real y = x;
  switch (activation.kind) {
    case Activation::identity: break;
    case Activation::relu:
      y = x <= activation.threshold ? 0 : (x > activation.upper_bound ? activation.upper_bound : x);
      break;
    case Activation::gelu: y = x / 2 * std::erfc(x * Real(-0.7071067811865476)); break;
    case Activation::gelu_tanh: y = x * sigmoid(Real(1.5957691216057308) * x * (1 + Real(0.044715) * x * x)); break;
    case Activation::silu: y = x * sigmoid(x); break;
    case Activation::abs: y = std::fabs(x); break;
    case Activation::leaky_relu: y = x < 0 ? activation.slope * x : x; break;
    case Activation::sigmoid: y = sigmoid(x); break;
    case Activation::tanh: y = std::tanh(activation.slope * x); break;
  }
  return activation.scale * y;
}

/// activation(alpha * feature_scale * token_scale * sum + beta * beta_scale * c + bias).
/// Each operand is absent or broadcast to the output, [tokens, features]. With beta 0, c and beta_scale are absent.
struct Epilogue {
  float alpha = 1, beta = 0;
  View feature_scale;  ///< Its row_stride is 0.
  View token_scale;    ///< Its col_stride is 0.
  View bias, c, beta_scale;
  Activation activation;

  /// Whether the output is the sum itself.
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_trivial() const {
    return alpha == 1 && !feature_scale.is_present() && !token_scale.is_present() && !bias.is_present() &&
           !c.is_present() && activation.kind == Activation::identity && activation.scale == 1;
  }

  template <class Real>
  [[nodiscard]] SPMUL_HOST_DEVICE Real scaled_c(std::int64_t batch, std::int64_t token, std::int64_t feature) const {
    const Real scale = beta_scale.is_present() ? beta * beta_scale.load<Real>(batch, token, feature) : beta;
    return scale != 0 ? scale * c.load<Real>(batch, token, feature) : 0;
  }

  template <class Real>
  [[nodiscard]] SPMUL_HOST_DEVICE Real apply(Real sum, std::int64_t batch, std::int64_t token,
                                             std::int64_t feature) const {
    Real scale = alpha;
    if (feature_scale.is_present()) scale *= feature_scale.load<Real>(batch, 0, feature);
    if (token_scale.is_present()) scale *= token_scale.load<Real>(batch, token, 0);
    Real value = scale * sum;
    if (c.is_present()) value += scaled_c<Real>(batch, token, feature);
    if (bias.is_present()) value += bias.load<Real>(batch, token, feature);
    return activate(activation, value);
  }
};

}  // namespace spmul
