// The C function that converts rows to an 8-bit type.
#include "spmul/quantize.h"

#include "api/boundary.hpp"
#include "api/operand.hpp"
#include "cpu/quantize_rows.hpp"
#include "cuda/quantize_rows.hpp"

using namespace spmul;
using namespace spmul::api;

namespace {

void require_type(const DenseOperand& operand, bool is_supported, const char* supported) {
  if (!is_supported) fail(Status::type, operand.name, " has type ", operand.view.type, "; expected ", supported);
}

void require_shape(const DenseOperand& operand, Shape expected) {
  require(shape_of(operand.view) == expected, operand.name, " is ", shape_of(operand.view), "; expected ", expected);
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

    const RowQuantization call{input.view, values.view, factors.view};
    if (input.device.kind == SPMUL_CUDA) {
      cuda::quantize_rows({input.device, stream}, call);
    } else {
      cpu::quantize_rows(call);
    }
  });
}
