// Binds the calls that run, explain and tune a 2:4 product.
#include "module.hpp"
#include "product.hpp"

namespace spmul::python {
namespace {

nb::str to_text(const std::string& text) { return nb::str(text.data(), text.size()); }

/// Binds a function of spmul.linear's arguments and a grouped product's ends, which ends by calling `finish` on their
/// product.
template <class Finish>
void bind_like_linear(nb::module_& module, const char* name, Finish finish) {
  const auto function = [finish](nb::handle x, Weight& weight, const Settings& settings, nb::handle bias,
                                 nb::handle weight_scale, nb::handle input_scale, nb::handle out, nb::handle residual,
                                 nb::handle ends) {
    Product product(Side::right, weight, Array::input(x, "x"), out, settings, ends);
    product.set_bias(bias);
    product.set_weight_scale(weight_scale);
    product.set_input_scale(input_scale);
    product.set_residual(residual);
    return finish(product);
  };
  const auto any = nb::arg().none();
  module.def(name, function, any, nb::arg(), nb::arg(), any, any, any, any, nb::arg() = nb::none(),
             nb::arg() = nb::none());
}

nb::object multiply(nb::handle dense, Weight& weight, const Settings& settings, bool is_weight_left, nb::handle alpha,
                    nb::handle beta, nb::handle c, nb::handle bias, nb::handle out) {
  Product product(is_weight_left ? Side::left : Side::right, weight, Array::input(dense, is_weight_left ? "b" : "a"),
                  out, settings);
  product.set_alpha(alpha);
  product.set_addend(beta, c);
  product.set_bias(bias);
  return product.run();
}

void make_settings(Settings* settings, int activation, float threshold, float upper_bound, float scale, int out_type,
                   bool fast, int kernel, const char* plan, bool gated, bool residual_is_factor) {
  new (settings) Settings{{static_cast<Activation::Kind>(activation), threshold, upper_bound, 1, scale},
                          static_cast<Type>(out_type),
                          fast,
                          static_cast<Kernel>(kernel),
                          *plan == '\0' ? std::nullopt : std::optional(plan_from_json(plan)),
                          gated,
                          residual_is_factor};
}

}  // namespace

void bind_products(nb::module_& module) {
  nb::class_<Settings>(module, "Settings").def("__init__", make_settings);
  module.def("check_plan_text", [](const char* json) { plan_from_json(json); });

  bind_like_linear(module, "linear", [](Product& product) { return product.run(); });
  bind_like_linear(module, "explain", [](Product& product) { return to_text(product.explain()); });
  bind_like_linear(module, "tune", [](Product& product) {
    const auto [plan, microseconds] = product.tune();
    return nb::make_tuple(to_text(plan_to_json(plan)), microseconds.tuned, microseconds.by_default);
  });
  const auto any = nb::arg().none();
  module.def("matmul", multiply, any, nb::arg(), nb::arg(), nb::arg(), any, any, any, any, any);
}

}  // namespace spmul::python
