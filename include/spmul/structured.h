/* Structured (2:4) sparsity in C: prune, check, compress, multiply and tune.
 *
 * A weight is [out, in], and its groups run along `in`. Calls on a GPU are ordered on the given stream. Unless noted
 * they allocate nothing and never wait, so they can be captured in a CUDA graph. Every call is thread-safe. */
#ifndef SPMUL_STRUCTURED_H
#define SPMUL_STRUCTURED_H

#include <math.h>

#include "spmul/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t spmul_pattern;
enum {
  SPMUL_PATTERN_2_4 = 0,
  SPMUL_PATTERN_1_2 = 1 /* fp32 only: what TF32 tensor cores need */
};

typedef int32_t spmul_prune_method;
enum {
  SPMUL_PRUNE_STRIP = 0, /* the largest magnitudes of each group; ties keep the lower index, and NaN is largest */
  SPMUL_PRUNE_TILE = 1   /* the heaviest mask of each square block whose transpose has the pattern too */
};

/* A compressed weight, or a batch of them, in the caller's memory. The buffer has no header and may be copied to any
 * address or device. Its bytes may change between releases: do not store them.
 *
 * With `bits`, compressing also quantizes an fp16 or bf16 weight. Each `group_size` columns of a row share a scale of
 * the weight's type: their largest magnitude over 7, or over 127 for 8 bits. A level is a value over its scale, rounded
 * to nearest even, and stands for level * scale rounded to the weight's type. So zeros stay zero. Values that share a
 * scale with an infinity or NaN become NaN. */
typedef struct spmul_packed {
  void* data; /* aligned to 16 bytes */
  size_t bytes;
  spmul_type type; /* fp16, bf16, fp32, int8, fp8 e4m3 or fp8 e5m2 */
  spmul_device device;
  spmul_pattern pattern;
  int64_t rows, cols;  /* of the dense weight */
  int64_t batches;     /* 0 and 1 both mean a single weight */
  int64_t batch_bytes; /* from one weight to the next, a multiple of 16; 0 means that they lie back to back */
  int32_t bits;        /* of a level: 4 or 8; 0 keeps the values as they are */
  int32_t group_size;  /* 32, 64 or a multiple of 128; 0 means one scale for each row */
} spmul_packed;

/* The size of the buffer that `weight` needs. Its data, bytes and device are not read. */
SPMUL_API spmul_status spmul_packed_bytes(const spmul_packed* weight, size_t* bytes);

/* Zeros are the defaults, and so is a null pointer to the struct. */
typedef struct spmul_prune_options {
  size_t struct_size;
  spmul_stream stream;
  spmul_pattern pattern;
  spmul_prune_method method; /* read by spmul_prune alone */
} spmul_prune_options;

/* `pruned` may be `weight` itself. */
SPMUL_API spmul_status spmul_prune(const spmul_dense* weight, const spmul_dense* pruned,
                                   const spmul_prune_options* options);

/* Sets *result to 1 or 0. Waits for the stream. */
SPMUL_API spmul_status spmul_is_pruned(const spmul_dense* weight, int32_t* result, const spmul_prune_options* options);

/* Where a group with too many nonzeros starts. */
typedef struct spmul_position {
  int64_t batch, row, column;
} spmul_position;

/* Waits for the stream. A weight that is not pruned gives SPMUL_ERROR_PATTERN and leaves `packed` as it was; its first
 * bad group goes to `bad_group`, unless that is null. */
SPMUL_API spmul_status spmul_compress(const spmul_dense* weight, const spmul_packed* packed, spmul_position* bad_group,
                                      spmul_stream stream);

/* Where a check that does not wait leaves its answer: memory on the weight's device. Either pointer may be null. */
typedef struct spmul_pattern_status {
  int32_t* is_bad;      /* 0 for a pruned weight, else 1 */
  int64_t* first_group; /* -1 for a pruned weight, else (batch * rows + row) * cols + column of the first bad group */
} spmul_pattern_status;

SPMUL_API spmul_status spmul_check_async(const spmul_dense* weight, spmul_pattern_status status,
                                         const spmul_prune_options* options);

/* Always writes a usable weight: a group with too many nonzeros keeps its first ones, and is reported in `status`. */
SPMUL_API spmul_status spmul_compress_async(const spmul_dense* weight, const spmul_packed* packed,
                                            spmul_pattern_status status, spmul_stream stream);

SPMUL_API spmul_status spmul_to_dense(const spmul_packed* packed, const spmul_dense* weight, spmul_stream stream);

typedef int32_t spmul_activation_kind;
enum {
  SPMUL_IDENTITY = 0,
  SPMUL_RELU = 1, /* 0 where x <= threshold, else min(x, upper_bound) */
  SPMUL_GELU = 2, /* the erf form */
  SPMUL_GELU_TANH = 3,
  SPMUL_SILU = 4,
  SPMUL_ABS = 5,
  SPMUL_LEAKY_RELU = 6, /* slope * x where x < 0 */
  SPMUL_SIGMOID = 7,
  SPMUL_TANH = 8 /* tanh(slope * x) */
};

typedef struct spmul_activation {
  spmul_activation_kind kind;
  float threshold, upper_bound, slope;
  float scale; /* multiplies the result, for every kind */
} spmul_activation;

/* A family of GPU kernels. Where the one asked for cannot take a call, another runs, and spmul_explain says why. */
typedef int32_t spmul_kernel;
enum { SPMUL_KERNEL_AUTO = 0, SPMUL_KERNEL_NARROW = 1, SPMUL_KERNEL_WIDE = 2, SPMUL_KERNEL_MMA = 3 };

/* A kernel and its configuration, for one release and one model of card. Copy it freely; store it as JSON. */
typedef struct spmul_plan {
  int32_t opaque[16];
} spmul_plan;

/* D = activation(Z) + residual, where Z = alpha * row_scale * col_scale * product + beta * beta_scale * C + bias.
 * The six operands are optional, may be of any real type, and broadcast: each of their sizes is D's or 1.
 *
 * A gated weight has 2h rows, the gate's first, and D has h features: activation(Z's first h) * Z's last h + residual.
 * The operands of Z then broadcast to all 2h.
 * Start from spmul_multiply_defaults(); a null pointer to the struct means the same. */
typedef struct spmul_multiply_options {
  size_t struct_size;
  spmul_stream stream;
  float alpha, beta;
  const spmul_dense* c; /* may be D; not read when beta is 0 */
  const spmul_dense* bias;
  const spmul_dense* row_scale;  /* one column: a value for each row of D */
  const spmul_dense* col_scale;  /* one row: a value for each column of D */
  const spmul_dense* beta_scale; /* C is not read where this is 0 */
  spmul_activation activation;
  int32_t fast;                /* nonzero permits TF32 and fp8's short accumulator */
  spmul_kernel kernel;         /* automatic means the variable SPMUL_KERNEL if that is set, else the cost model */
  const spmul_plan* plan;      /* one that does not suit the release, the card or the call is ignored, with a warning */
  const spmul_dense* residual; /* may be D */
  const spmul_dense* ends;     /* makes any call grouped, as spmul_grouped_linear does with its own */
  void* workspace;             /* optional; see spmul_workspace_bytes */
  size_t workspace_bytes;
  int32_t gated;
  int32_t residual_is_factor; /* nonzero multiplies by the residual, as when the gate has a weight of its own */
} spmul_multiply_options;

static inline spmul_multiply_options spmul_multiply_defaults(void) {
  const spmul_multiply_options defaults = {sizeof(spmul_multiply_options),
                                           NULL,
                                           1,
                                           0,
                                           NULL,
                                           NULL,
                                           NULL,
                                           NULL,
                                           NULL,
                                           {SPMUL_IDENTITY, 0, INFINITY, 1, 1},
                                           0,
                                           SPMUL_KERNEL_AUTO,
                                           NULL,
                                           NULL,
                                           NULL,
                                           NULL,
                                           0,
                                           0,
                                           0};
  return defaults;
}

/* D [tokens, out] from x [tokens, in] times the weight's transpose. x has the weight's type. An input with a single
 * batch serves every batch of D. */
SPMUL_API spmul_status spmul_linear(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                                    const spmul_multiply_options* options);

/* D [out, tokens] from the weight times b [in, tokens]. */
SPMUL_API spmul_status spmul_matmul(const spmul_packed* weight, const spmul_dense* b, const spmul_dense* d,
                                    const spmul_multiply_options* options);

/* The products of a mixture of experts, in one launch. `weight` has a batch for each group, and the rows of x and D are
 * sorted by group. `ends` is one row of int32 or int64 on their device, with the row at which each group ends. Rows
 * after the last end become 0. An operand of the epilogue may have a batch for each group.
 *
 * An end may not fall, nor pass the last row. On the CPU that is an error. A GPU's call does not wait to see the ends,
 * so there all of D becomes NaN, or an integer type's least value. */
SPMUL_API spmul_status spmul_grouped_linear(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* ends,
                                            const spmul_dense* d, const spmul_multiply_options* options);

/* The next four take spmul_linear's arguments. To ask about spmul_matmul, pass the transposes of its dense operands. */

/* No call needs a workspace. But a GPU's fast kernels read only an x whose lines are contiguous and aligned to 16
 * bytes, and any other x is first copied to a workspace that has this many bytes. It lies on the weight's device, is
 * aligned to 16 bytes, and is in use until the call's work on the stream has ended. */
SPMUL_API spmul_status spmul_workspace_bytes(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                                             const spmul_multiply_options* options, size_t* bytes);

/* The kernel that the call would run, and why. The text starts with the kernel's name and is cut to fit. */
SPMUL_API spmul_status spmul_explain(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                                     const spmul_multiply_options* options, char* text, size_t capacity);

/* Sets *count to the number of plans that can run the call, and writes up to `capacity` of them, the default first. */
SPMUL_API spmul_status spmul_list_plans(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                                        const spmul_multiply_options* options, spmul_plan* plans, size_t capacity,
                                        size_t* count);

/* Microseconds a call. Both are 0 on the CPU, which has one plan. */
typedef struct spmul_timing {
  float tuned, by_default;
} spmul_timing;

/* Times the plans with a cold cache and gives the fastest. It allocates, waits, and writes to no operand, not even D.
 * `timing` may be null. */
SPMUL_API spmul_status spmul_tune(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                                  const spmul_multiply_options* options, spmul_plan* best, spmul_timing* timing);

/* Succeeds if `plan` was made by this release for this model of device; otherwise the error says what differs. */
SPMUL_API spmul_status spmul_check_plan(const spmul_plan* plan, spmul_device device);

enum { SPMUL_PLAN_JSON_BYTES = 512 };

SPMUL_API spmul_status spmul_plan_to_json(const spmul_plan* plan, char json[SPMUL_PLAN_JSON_BYTES]);
SPMUL_API spmul_status spmul_plan_from_json(const char* json, spmul_plan* plan);

#ifdef __cplusplus
}
#endif

#endif
