// Binds the conversion of rows to an 8-bit type, alone and before a product.
#include "spmul/quantize.hpp"

#include <functional>
#include <numeric>

#include "module.hpp"
#include "product.hpp"
#include "slices.hpp"

namespace spmul::python {
namespace {

Array rows_of(nb::handle object) {
  Array x = Array::input(object, "x");
  if (x.ndim() == 0) fail(Status::argument, "x is a scalar; expected at least one dimension");
  return x;
}

Axes one_per_row(Axes shape) {
  shape[-1] = 1;
  return shape;
}

void convert(Strided x, Strided quantized, Strided scales, Stream stream) {
  std::array operands{&x, &quantized, &scales};
  Slices slices(operands, 1);
  slices.choose_inner_axis({});
  const Unlocked released;
  for (std::int64_t i = 0; i < slices.count(); ++i) {
    const auto part = [&](const Strided& operand) { return slices.slice(operand, i).matrix(); };
    quantize_rows(part(x), part(quantized), part(scales), stream);
  }
}

/// For x of [..., cols], gives its quantized form and the scales as [..., 1].
nb::tuple quantize(nb::handle object, int type) {
  const Array x = rows_of(object);
  const Array quantized = x.empty_beside(x.shape, static_cast<Type>(type), "quantized");
  const Array scales = x.empty_beside(one_per_row(x.shape), Type::fp32, "scales");
  convert(x, quantized, scales, x.stream());
  return nb::make_tuple(quantized.object, scales.object);
}

/// Rows that lie `pitch` elements apart in scratch memory. They keep the library and the device of `beside`.
Array rows_at(std::byte* data, Type type, const Axes& shape, std::int64_t pitch, Array beside) {
  beside.data = data;
  beside.type = type;
  beside.shape = beside.strides = shape;
  beside.strides[-1] = 1;
  for (int axis = shape.size() - 2; axis >= 0; pitch *= shape[axis--]) beside.strides[axis] = pitch;
  return beside;
}

/// Converts x to the weight's type and multiplies. With few tokens the host bounds this, so it is one call, and one
/// allocation holds the converted rows, aligned for the fast kernels, and their scales.
nb::object quantized_linear(nb::handle object, Weight& weight, const Settings& settings, nb::handle bias,
                            nb::handle weight_scale, nb::handle residual) {
  const Array x = rows_of(object);
  const std::int64_t rows = std::reduce(x.shape.begin(), x.shape.end() - 1, std::int64_t{1}, std::multiplies());
  const std::int64_t pitch = (x.shape[-1] + 15) / 16 * 16;
  const std::array<std::int64_t, 2> bytes{rows, pitch + size_of(Type::fp32)};
  const Scratch scratch(x, {bytes.data(), 2});
  Array tokens = rows_at(scratch.data(), weight.type(), x.shape, pitch, x);
  Array scales = rows_at(scratch.data() + rows * pitch, Type::fp32, one_per_row(x.shape), 1, x);
  convert(x, tokens, scales, x.stream());

  Product product(Side::right, weight, std::move(tokens), nb::none(), settings);
  product.set_bias(bias);
  product.set_weight_scale(weight_scale);
  product.set_token_scales(std::move(scales));
  product.set_residual(residual);
  return product.run();
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize_rows", quantize);
  const auto any = nb::arg().none();
  module.def("quantized_linear", quantized_linear, any, nb::arg(), nb::arg(), any, any, any);
}

}  // namespace spmul::python
