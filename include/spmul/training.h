/* Training a 2:4 layer in C: packing under a mask, and transposing.
 *
 * The gradient of x is spmul_linear of the result's gradient and the weight's transpose. That needs a transpose that is
 * 2:4 too, as SPMUL_PRUNE_TILE makes it. These calls take fp16, bf16 and fp32, and packed weights that are 2:4 and have
 * no `bits`. They allocate nothing and never wait. */
#ifndef SPMUL_TRAINING_H
#define SPMUL_TRAINING_H

#include "spmul/structured.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The bits of `overfull`, which lies on the weight's device: where a group keeps more than two of four. The packed
 * weight that it spoils gets a NaN in each row, so that no product with it gives a number. */
enum {
  SPMUL_OVERFULL_ROW = 1,   /* spoils `packed` */
  SPMUL_OVERFULL_COLUMN = 2 /* spoils `transposed` */
};

/* Packs the elements of `weight` where the boolean `mask` is true, and their transpose, in one pass. An fp32 weight may
 * be rounded to a 16-bit type on the way. `transposed` may be null. */
SPMUL_API spmul_status spmul_compress_masked(const spmul_dense* weight, const spmul_dense* mask,
                                             const spmul_packed* packed, const spmul_packed* transposed,
                                             int32_t* overfull, spmul_stream stream);

/* Packs the transpose of the nonzeros of `packed`. With a null `transposed` it only finds out whether that is 2:4. */
SPMUL_API spmul_status spmul_transpose(const spmul_packed* packed, const spmul_packed* transposed, int32_t* overfull,
                                       spmul_stream stream);

/* `masked` becomes `weight` where `mask` is true, and 0 elsewhere. It may be `weight` itself. */
SPMUL_API spmul_status spmul_apply_mask(const spmul_dense* weight, const spmul_dense* mask, const spmul_dense* masked,
                                        spmul_stream stream);

#ifdef __cplusplus
}
#endif

#endif
