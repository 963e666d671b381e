/* General sparse matrices in C: any pattern, and every element type but fp8. */
#ifndef SPMUL_GENERAL_H
#define SPMUL_GENERAL_H

#include "spmul/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t spmul_layout;
enum { SPMUL_CSR = 1, SPMUL_CSC = 2, SPMUL_COO = 3 };

typedef struct spmul_array {
  void* data;
  size_t bytes; /* the memory available */
} spmul_array;

/* A sparse matrix in the caller's memory. In CSR, row_indices holds rows + 1 pointers; in CSC, col_indices holds
 * cols + 1. Pointers run from index_base to index_base + entries. Every other array holds `entries` elements. */
typedef struct spmul_sparse_arrays {
  spmul_layout layout;
  spmul_type type;
  spmul_type index_type; /* SPMUL_INT32 or SPMUL_INT64 */
  int32_t index_base;    /* 0 or 1 */
  spmul_device device;
  int64_t rows, cols, entries;
  spmul_array row_indices, col_indices, values;
} spmul_sparse_arrays;

/* A source of GPU memory that is ordered by streams, as cudaMallocAsync is: work that uses a block may still be queued
 * on `stream` when the block comes back. A block that a matrix kept comes back idle, with a null stream. `allocate`
 * returns memory aligned to 256 bytes, or NULL. Either may be called on any thread that calls spmul. */
typedef struct spmul_allocator {
  void* (*allocate)(size_t bytes, int32_t device, spmul_stream stream, void* user_data);
  void (*deallocate)(void* data, size_t bytes, int32_t device, spmul_stream stream, void* user_data);
  void* user_data;
} spmul_allocator;

typedef struct spmul_sparse_options {
  size_t struct_size;
  spmul_stream stream;
  /* Serves the matrix, and the scratch and the result of each product whose first sparse factor it is. All zero means
   * spmul's own pool. Matrices on the CPU ignore it. */
  spmul_allocator allocator;
} spmul_sparse_options;

/* A matrix with its own copy of the entries: sorted, and with repeats added in its type. It also keeps what its first
 * uses work out: the transpose, values in another type, the division of work. Any number of threads and streams may use
 * it at once. But for spmul_sparse_with_values, it never changes, and a call that makes one waits for its stream. */
typedef struct spmul_sparse spmul_sparse;

/* Checks the indices, which may be unsorted and repeated; an error gives the position of the first bad one. Repeated
 * integers whose sum leaves their type are refused. Later changes to the arrays are not seen. Null options are the
 * defaults. */
SPMUL_API spmul_status spmul_sparse_create(const spmul_sparse_arrays* arrays, const spmul_sparse_options* options,
                                           spmul_sparse** matrix);

/* Keeps the elements that are not zero. */
SPMUL_API spmul_status spmul_sparse_from_dense(const spmul_dense* dense, const spmul_sparse_options* options,
                                               spmul_sparse** matrix);

typedef int32_t spmul_operation;
enum { SPMUL_AS_IS = 0, SPMUL_TRANSPOSE = 1, SPMUL_CONJUGATE = 2, SPMUL_ADJOINT = 3 };

/* Another handle on the same entries, made without a copy. The handles may be destroyed in any order. */
SPMUL_API spmul_status spmul_sparse_view(const spmul_sparse* matrix, spmul_operation operation, spmul_sparse** view);

/* The same pattern, with its analysis, over the caller's `values`: a contiguous vector of any type, in the order of
 * sorted CSR. They are not copied. Each call reads them on its own stream, so they may change between calls, and must
 * outlast the last. This waits only the first time that the pattern is needed by rows and lies by columns. */
SPMUL_API spmul_status spmul_sparse_with_values(const spmul_sparse* matrix, const spmul_dense* values,
                                                spmul_stream stream, spmul_sparse** result);

/* The last handle waits for the queued work that reads the matrix. It must outlive any CUDA graph that does. */
SPMUL_API void spmul_sparse_destroy(spmul_sparse* matrix);

typedef struct spmul_sparse_info {
  size_t struct_size;
  int64_t rows, cols, entries;
  size_t bytes; /* all the memory that it keeps at present */
  spmul_type type;
  spmul_layout layout; /* SPMUL_CSR or SPMUL_CSC: the one that can be exported without transposing */
  spmul_device device;
} spmul_sparse_info;

SPMUL_API spmul_status spmul_sparse_get_info(const spmul_sparse* matrix, spmul_sparse_info* info);

/* Fills arrays of any layout, which must state the matrix's device, shape and entries. Indices come out sorted and
 * unique; COO is in the order of CSR. Values take a same-kind cast. */
SPMUL_API spmul_status spmul_sparse_export(const spmul_sparse* matrix, const spmul_sparse_arrays* arrays,
                                           spmul_stream stream);

/* The values alone, into a contiguous vector in the order of sorted CSR. They take a same-kind cast. */
SPMUL_API spmul_status spmul_sparse_get_values(const spmul_sparse* matrix, const spmul_dense* values,
                                               spmul_stream stream);

/* Values take a same-kind cast. */
SPMUL_API spmul_status spmul_sparse_to_dense(const spmul_sparse* matrix, const spmul_dense* dense, spmul_stream stream);

/* NumPy's promotion. With any other type, bf16 promotes as fp32 does. */
SPMUL_API spmul_status spmul_promote_types(spmul_type a, spmul_type b, spmul_type* promoted);

/* The type of an array of `type` times a scalar of `scalar_type`. Only the scalar's kind counts, as for alpha. */
SPMUL_API spmul_status spmul_promote_with_scalar(spmul_type type, spmul_type scalar_type, spmul_type* promoted);

/* Exactly one of the pointers is set. */
typedef struct spmul_operand {
  const spmul_sparse* sparse;
  const spmul_dense* dense;
  spmul_operation operation;
} spmul_operand;

/* One number in host memory. */
typedef struct spmul_scalar {
  const void* value;
  spmul_type type;
} spmul_scalar;

/* How a product adds and multiplies. Only stored entries take part, and an element of a dense result with none holds
 * the identity: 0, or an infinity, or an integer type's highest or lowest value. A minimum or maximum takes real
 * numbers, passes NaN on, and saturates integers. In min_plus and max_plus, their identity stays as an infinity would,
 * unless it is 0. */
typedef int32_t spmul_semiring;
enum { SPMUL_PLUS_TIMES = 0, SPMUL_MIN_PLUS = 1, SPMUL_MAX_PLUS = 2, SPMUL_MIN_TIMES = 3, SPMUL_MAX_TIMES = 4 };

/* D = alpha * A B + beta * C, typed as NumPy types that expression. All zero but struct_size gives the defaults.
 *
 * A B has the compute type: integers wrap, bool is the OR of ANDs, and 16-bit floats are summed in fp32. The scaling
 * has that type promoted with C's. A scalar other than 0 and 1 that is of a higher kind (bool, integer, real, complex)
 * raises it to int64, fp64 or complex. D takes a same-kind cast of the outcome. */
typedef struct spmul_general_options {
  size_t struct_size;
  spmul_scalar alpha;      /* a null value means 1 */
  spmul_scalar beta;       /* a null value means 0; with 0, C is not read */
  spmul_operand c;         /* of D's shape; it may be D, which is the default for a dense D */
  spmul_type compute_type; /* of no lower a kind than A and B; 0 means their promotion, or D's type if wider */
  spmul_type result_type;  /* of a sparse D; 0 means the scaling's type */
  size_t scratch_bytes;    /* the budget within which sparse x sparse works in slices; 0 means 256 MiB */
  spmul_stream stream;
  spmul_semiring semiring; /* any but the default needs alpha 1 and beta 0 */
  /* Sparse factors keep the patterns of their last few products, so that a repeat only adds up the values. With 1, this
   * product neither uses such a pattern nor keeps its own. */
  int32_t one_off;
  const spmul_sparse* mask; /* for sparse x sparse: A B is computed only at its stored entries, whatever their values */
} spmul_general_options;

/* A product with a dense result. A or B, or both, are sparse. With one dense factor it waits for the GPU only the first
 * time that the matrix is used in that direction and type, and can then be captured in a CUDA graph. */
SPMUL_API spmul_status spmul_general_multiply(const spmul_operand* a, const spmul_operand* b, const spmul_dense* d,
                                              const spmul_general_options* options);

/* The kernel that spmul_general_multiply would run, and why. The text starts with the kernel's name and is cut to fit.
 * It writes nothing to D, and never waits. */
SPMUL_API spmul_status spmul_general_explain(const spmul_operand* a, const spmul_operand* b, const spmul_dense* d,
                                             const spmul_general_options* options, char* text, size_t capacity);

/* A product with a sparse result, which is a new matrix. If all operands are sparse it keeps entries that cancel to
 * zero; otherwise it has the elements that are not zero. */
SPMUL_API spmul_status spmul_general_multiply_to_sparse(const spmul_operand* a, const spmul_operand* b,
                                                        const spmul_general_options* options, spmul_sparse** d);

/* D = A B for the caller's arrays, whose indices are checked as by spmul_sparse_create. Nothing is kept. The CPU reads
 * them in place if A, B and D have one type of 32 bits or more; other cases make a matrix for the call. */
SPMUL_API spmul_status spmul_general_multiply_arrays(const spmul_sparse_arrays* a, const spmul_dense* b,
                                                     const spmul_dense* d, const spmul_sparse_options* options);

/* Sampled product: the elements of A B at the stored entries of `pattern`, whose values are not read. A and B are both
 * dense or both sparse. `values` is a contiguous vector in the order of sorted CSR, and is typed as a dense D is. It
 * waits, and can be captured, as a product with one dense factor does. */
SPMUL_API spmul_status spmul_general_sddmm(const spmul_sparse* pattern, const spmul_operand* a, const spmul_operand* b,
                                           const spmul_dense* values, spmul_stream stream);

/* All zero but struct_size gives the defaults. */
typedef struct spmul_add_options {
  size_t struct_size;
  spmul_scalar alpha, beta; /* a null value means 1 */
  spmul_type result_type;   /* takes a same-kind cast; 0 means the type that NumPy gives the sum */
  spmul_stream stream;
} spmul_add_options;

/* A new matrix alpha * A + beta * B, with the entries of either, even those that cancel. With a null B it is alpha * A,
 * which shares A's pattern and has values of its own. */
SPMUL_API spmul_status spmul_sparse_add(const spmul_sparse* a, const spmul_sparse* b, const spmul_add_options* options,
                                        spmul_sparse** d);

#ifdef __cplusplus
}
#endif

#endif
