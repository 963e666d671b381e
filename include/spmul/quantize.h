/* Conversion to the 8-bit types, and between a 4- or 8-bit weight and its levels and scales. */
#ifndef SPMUL_QUANTIZE_H
#define SPMUL_QUANTIZE_H

#include "spmul/structured.h"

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

/* The next two are for storing a weight with `bits`, and for one that was quantized by other means. They are exact, and
 * work on the host: a packed weight's bytes may be copied to any device.
 *
 * `levels` is int8, with the weight's shape and its zeros. `scales` has the weight's type, a row for each of its rows,
 * and a column for each `group_size` columns or part of that. */

/* Levels must be 2:4, and for 4 bits from -8 to 7. Scales may have either sign. An error leaves `packed` as it was. */
SPMUL_API spmul_status spmul_from_levels(const spmul_dense* levels, const spmul_dense* scales,
                                         const spmul_packed* packed);

SPMUL_API spmul_status spmul_to_levels(const spmul_packed* packed, const spmul_dense* levels,
                                       const spmul_dense* scales);

#ifdef __cplusplus
}
#endif

#endif
