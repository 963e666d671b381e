// The C functions that convert rows to an 8-bit type, and a quantized weight to and from its levels.
#include "spmul/quantize.h"

#include "api/structured/checks.hpp"

using namespace spmul;
using namespace spmul::api;

namespace {

Quantized check_levels(const spmul_packed* packed, const DenseOperand& levels, const DenseOperand& scales) {
  const PackedOperand weight = check_packed(packed, "packed");
  const PackedView& view = weight.view;
  require(view.bits != 0, "packed.bits is 0; expected 4 or 8");
  if (weight.device.kind != SPMUL_CPU) fail(Status::device, "packed is on ", weight.device, "; expected the host");
  require_type(levels, levels.view.type == Type::int8, "int8");
  require_type(scales, scales.view.type == view.type, "the weight's");
  require_shape(levels, shape_of(view));
  require_shape(scales, {view.batches, view.rows, ceil_div(view.cols, view.scale_cols)});
  for (const DenseOperand* part : {&levels, &scales}) {
    require_same_device(*part, weight);
    require_disjoint(weight, *part);
  }
  return {view};
}

}  // namespace

spmul_status spmul_quantize_rows(const spmul_dense* x, const spmul_dense* quantized, const spmul_dense* scales,
                                 spmul_stream stream) {
  return guarded(__func__, [&] {
    const DenseOperand input = check_input(x, "x");
    const DenseOperand values = check_output(quantized, "quantized");
    const DenseOperand factors = check_output(scales, "scales");
    const Type wide = input.view.type, narrow = values.view.type;
    require_type(input, wide == Type::fp16 || wide == Type::bf16 || wide == Type::fp32, "fp16, bf16 or fp32");
    require_type(values, narrow == Type::int8 || is_fp8(narrow), "int8, fp8_e4m3 or fp8_e5m2");
    require_type(factors, factors.view.type == Type::fp32, "fp32");
    require_shape(values, shape_of(input.view));
    require_shape(factors, {input.view.batches, input.view.rows, 1});
    require_same_device(values, input);
    require_same_device(factors, input);
    require_disjoint(values, input);
    require_disjoint(factors, input);
    require_disjoint(factors, values);
    if (input.view.rows == 0) return;
    structured_backend(input.device).quantize_rows({input.device, stream}, {input.view, values.view, factors.view});
  });
}

spmul_status spmul_from_levels(const spmul_dense* levels, const spmul_dense* scales, const spmul_packed* packed) {
  return guarded(__func__, [&] {
    const DenseOperand steps = check_input(levels, "levels"), factors = check_input(scales, "scales");
    const Quantized weight = check_levels(packed, steps, factors);
    require(weight.bits == 8 || cpu::fit_four_bits(steps.view), "a level does not fit 4 bits; expected -8 to 7");
    const std::int64_t first = cpu::first_bad_group(steps.view, weight.pattern);
    if (first != no_bad_group) fail_at_group("levels", weight, first, nullptr);
    cpu::from_levels(steps.view, factors.view, weight);
  });
}

spmul_status spmul_to_levels(const spmul_packed* packed, const spmul_dense* levels, const spmul_dense* scales) {
  return guarded(__func__, [&] {
    const DenseOperand steps = check_output(levels, "levels"), factors = check_output(scales, "scales");
    const Quantized weight = check_levels(packed, steps, factors);
    require_disjoint(factors, steps);
    cpu::to_levels(weight, steps.view, factors.view);
  });
}
