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

/// activation(z) + residual, where z = alpha * feature_scale * token_scale * sum + beta * beta_scale * c + bias.
///
/// There is a z for each of the weight's rows. In a gated weight, a feature has two: its own, which is the gate, and
/// the one `up_rows` further down. Its result is activation(gate) * up + residual.
///
/// Each operand is absent or broadcast, to [tokens, features] if it is the residual, and else to [tokens, rows]. With
/// beta 0, c and beta_scale are absent.
struct Epilogue {
  float alpha = 1, beta = 0;
  View feature_scale;  ///< Its row_stride is 0.
  View token_scale;    ///< Its col_stride is 0.
  View bias, c, beta_scale;
  Activation activation;
  View residual{};
  std::int64_t up_rows = 0;         ///< Half of a gated weight's rows, or 0.
  bool residual_is_factor = false;  ///< The residual then multiplies.

  [[nodiscard]] constexpr bool is_gated() const { return up_rows != 0; }

  /// Whether the output is the sum itself.
  [[nodiscard]] SPMUL_HOST_DEVICE bool is_trivial() const {
    return alpha == 1 && !feature_scale.is_present() && !token_scale.is_present() && !bias.is_present() &&
           !c.is_present() && activation.kind == Activation::identity && activation.scale == 1 &&
           !residual.is_present() && !is_gated();
  }

  template <class Real>
  [[nodiscard]] SPMUL_HOST_DEVICE Real scaled_c(std::int64_t batch, std::int64_t token, std::int64_t row) const {
    const Real scale = beta_scale.is_present() ? beta * beta_scale.load<Real>(batch, token, row) : beta;
    return scale != 0 ? scale * c.load<Real>(batch, token, row) : 0;
  }

  template <class Real>
  [[nodiscard]] SPMUL_HOST_DEVICE Real z(Real sum, std::int64_t batch, std::int64_t token, std::int64_t row) const {
    Real scale = alpha;
    if (feature_scale.is_present()) scale *= feature_scale.load<Real>(batch, 0, row);
    if (token_scale.is_present()) scale *= token_scale.load<Real>(batch, token, 0);
    Real value = scale * sum;
    if (c.is_present()) value += scaled_c<Real>(batch, token, row);
    if (bias.is_present()) value += bias.load<Real>(batch, token, row);
    return value;
  }

  /// `up_sum` is read only if the weight is gated.
  template <class Real>
  [[nodiscard]] SPMUL_HOST_DEVICE Real apply(Real sum, Real up_sum, std::int64_t batch, std::int64_t token,
                                             std::int64_t feature) const {
    Real value = activate(activation, z(sum, batch, token, feature));
    if (is_gated()) value *= z(up_sum, batch, token, up_rows + feature);
    if (!residual.is_present()) return value;
    const Real other = residual.load<Real>(batch, token, feature);
    return residual_is_factor ? value * other : value + other;
  }
};

}  // namespace spmul
