// One 2:4 product on Python's arrays, with NumPy's rules for shapes.
#pragma once

#include "scratch.hpp"
#include "weights.hpp"

namespace spmul::python {

/// The options of a product that are neither arrays nor scales. Python makes one for each combination, and keeps it.
struct Settings {
  Activation activation;
  Type out_type{};  ///< Type{} leaves it to `out`, or to the weight's type.
  bool fast = false;
  Kernel kernel = Kernel::automatic;
  std::optional<Plan> plan;
  bool gated = false, residual_is_factor = false;
};

/// Where the weight stands: x @ w.T has it on the right, and w @ b on the left.
enum class Side : std::uint8_t { left, right };

/// Collects the operands, each stretched to the result's shape, and then makes one of the three calls at the end.
class Product {
 public:
  /// With `ends`, the weight has a batch for each group of the input's rows.
  Product(Side side, Weight& weight, Array input, nb::handle out, const Settings& settings,
          nb::handle ends = nb::none());

  // Each of these ignores None, and takes a number or an array.
  void set_bias(nb::handle bias);
  void set_weight_scale(nb::handle scale);
  void set_input_scale(nb::handle scale);
  void set_alpha(nb::handle alpha);
  void set_addend(nb::handle beta, nb::handle c);
  void set_residual(nb::handle residual);

  /// `set_input_scale`, for an array of [..., 1].
  void set_token_scales(Array scales) { add(token_scale_, std::move(scales)); }

  nb::object run();
  std::string explain();
  Tuned tune();

 private:
  [[nodiscard]] Axes result_shape() const;
  [[nodiscard]] Axes grouped_result_shape() const;
  /// Of the values before the activation, as [..., tokens, the weight's rows]. Each group has its own.
  [[nodiscard]] Axes sums_shape() const;
  [[nodiscard]] bool is_input_scattered() const;

  /// Gives the array, or multiplies a number into `factor`.
  std::optional<Array> array_or_factor(nb::handle value, const char* name, float& factor) const;
  /// Makes a vector of one value for each row of the result into a column.
  void stand_up(Strided& scale) const;
  /// From the result's axes as the caller sees them to [..., tokens, features].
  void orient(Strided& operand) const;
  void add(std::optional<Array>& slot, Array operand);

  [[nodiscard]] std::array<std::optional<Array>*, 6> epilogue_operands();
  /// Points the options at part(operand) for each of these operands.
  template <class Part>
  void select_operands(Part part);
  /// Offers a workspace if the call has a use for one, and has none yet.
  void offer_workspace(const Dense& x, const Packed& weight, const Dense& out);

  template <class Call>
  void call_for_groups(Call call);
  template <class Call>
  void call_for_slices(bool only_first, Call call);
  template <class Call>
  void for_each_call(bool only_first, Call call);
  void join_streams(bool before);

  Side side_;
  Weight& weight_;
  Array x_, out_;
  Axes shape_;              ///< The result's, as the caller sees it.
  bool has_tokens_ = true;  ///< False if the input is a vector.
  std::optional<Array> bias_, feature_scale_, token_scale_, c_, beta_scale_, residual_, ends_;
  std::optional<Scratch> workspace_;
  MultiplyOptions options_;
};

}  // namespace spmul::python
