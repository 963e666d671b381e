// Binds the conversion of rows to an 8-bit type.
#include "spmul/quantize.hpp"

#include "module.hpp"
#include "slices.hpp"

namespace spmul::python {
namespace {

/// For x of [..., cols], gives its quantized form and the scales as [..., 1].
nb::tuple quantize(nb::handle object, int type) {
  Array x = Array::input(object, "x");
  if (x.ndim() == 0) fail(Status::argument, "x is a scalar; expected at least one dimension");
  Axes one_per_row = x.shape;
  one_per_row[-1] = 1;
  Array quantized = x.empty_beside(x.shape, static_cast<Type>(type), "quantized");
  Array scales = x.empty_beside(one_per_row, Type::fp32, "scales");
  const Stream stream = x.stream();

  std::array<Strided*, 3> operands{&x, &quantized, &scales};
  Slices slices(operands, 1);
  slices.choose_inner_axis({});
  {
    const Unlocked released;
    for (std::int64_t i = 0; i < slices.count(); ++i) {
      const auto part = [&](const Strided& operand) { return slices.slice(operand, i).matrix(); };
      quantize_rows(part(x), part(quantized), part(scales), stream);
    }
  }
  return nb::make_tuple(quantized.object, scales.object);
}

}  // namespace

void bind_quantize(nb::module_& module) { module.def("quantize_rows", quantize); }

}  // namespace spmul::python
