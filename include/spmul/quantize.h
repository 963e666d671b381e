/* Conversion to the 8-bit types, with the scales that a product's epilogue takes. */
#ifndef SPMUL_QUANTIZE_H
#define SPMUL_QUANTIZE_H

#include "spmul/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes `quantized` and `scales` so that each row of x is close to its scale times its quantized row.
 *
 * x is fp16, bf16 or fp32. `quantized` has its shape and is int8, fp8 e4m3 or fp8 e5m2. `scales` is one column of fp32.
 * A scale is the row's largest magnitude over the type's largest value (127, 448 or 57344), and at least FLT_MIN; a row
 * of zeros has scale 1. Values are multiplied by the scale's reciprocal and rounded to nearest even. A row with an
 * infinity or NaN has such a scale too, so its products are NaN. The CPU and the GPU give the same numbers.
 *
 * On a GPU this is one kernel on `stream`. It allocates nothing and never waits. */
SPMUL_API spmul_status spmul_quantize_rows(const spmul_dense* x, const spmul_dense* quantized,
                                           const spmul_dense* scales, spmul_stream stream);

#ifdef __cplusplus
}
#endif

#endif
