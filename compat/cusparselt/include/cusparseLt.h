/* The C interface of cuSPARSELt 0.8, as spmul's drop-in library implements it.
 *
 * D = activation(alpha * op(A) * op(B) + beta * C + bias), where one of A and B is 2:4 sparse along K.
 * Data pointers are device memory unless noted. docs/cusparselt.md lists the differences from NVIDIA's library. */
#ifndef SPMUL_CUSPARSELT_H
#define SPMUL_CUSPARSELT_H

#include <cusparse.h>
#include <stddef.h>
#include <stdint.h>

#define CUSPARSELT_VER_MAJOR 0
#define CUSPARSELT_VER_MINOR 8
#define CUSPARSELT_VER_PATCH 1
#define CUSPARSELT_VER_BUILD 0
#define CUSPARSELT_VERSION (CUSPARSELT_VER_MAJOR * 1000 + CUSPARSELT_VER_MINOR * 100 + CUSPARSELT_VER_PATCH)

/* With a fixed type, a value that no enumerator has is an error to report and not undefined behaviour. */
#ifdef __cplusplus
#define CUSPARSELT_AS_INT : int
extern "C" {
#else
#define CUSPARSELT_AS_INT
#endif

#pragma GCC visibility push(default)

/* The caller allocates these five objects. They own no memory, so they may be copied, or dropped without a destroy. */

typedef struct {
  uint8_t data[512] __attribute__((aligned(16)));
} cusparseLtHandle_t;

typedef struct {
  uint8_t data[512] __attribute__((aligned(16)));
} cusparseLtMatDescriptor_t;

typedef struct {
  uint8_t data[512] __attribute__((aligned(16)));
} cusparseLtMatmulDescriptor_t;

typedef struct {
  uint8_t data[512] __attribute__((aligned(16)));
} cusparseLtMatmulAlgSelection_t;

typedef struct {
  uint8_t data[512] __attribute__((aligned(16)));
} cusparseLtMatmulPlan_t;

/* The library */

/* A handle serves every thread and every device: each call runs on its thread's current device. */
cusparseStatus_t cusparseLtInit(cusparseLtHandle_t* handle);
cusparseStatus_t cusparseLtDestroy(const cusparseLtHandle_t* handle);

cusparseStatus_t cusparseLtGetVersion(const cusparseLtHandle_t* handle, int* version);
cusparseStatus_t cusparseLtGetProperty(libraryPropertyType property, int* value);

const char* cusparseLtGetErrorName(cusparseStatus_t status);
const char* cusparseLtGetErrorString(cusparseStatus_t status);

/* Matrices */

/* 2:4, or 1:2 for fp32. */
typedef enum CUSPARSELT_AS_INT { CUSPARSELT_SPARSITY_50_PERCENT = 0 } cusparseLtSparsity_t;

typedef enum CUSPARSELT_AS_INT {
  CUSPARSELT_MAT_NUM_BATCHES = 0, /* int32_t */
  CUSPARSELT_MAT_BATCH_STRIDE = 1 /* int64_t, in elements; by default back to back; 0 shares one matrix */
} cusparseLtMatDescAttribute_t;

/* The sizes are those of the matrix as it is stored: before op, and before compression. */
cusparseStatus_t cusparseLtDenseDescriptorInit(const cusparseLtHandle_t* handle, cusparseLtMatDescriptor_t* matrix,
                                               int64_t rows, int64_t cols, int64_t ld, uint32_t alignment,
                                               cudaDataType type, cusparseOrder_t order);
cusparseStatus_t cusparseLtStructuredDescriptorInit(const cusparseLtHandle_t* handle, cusparseLtMatDescriptor_t* matrix,
                                                    int64_t rows, int64_t cols, int64_t ld, uint32_t alignment,
                                                    cudaDataType type, cusparseOrder_t order,
                                                    cusparseLtSparsity_t sparsity);
cusparseStatus_t cusparseLtMatDescriptorDestroy(const cusparseLtMatDescriptor_t* matrix);

/* In all six attribute functions, `data` is host memory that holds exactly `size` bytes. */
cusparseStatus_t cusparseLtMatDescSetAttribute(const cusparseLtHandle_t* handle, cusparseLtMatDescriptor_t* matrix,
                                               cusparseLtMatDescAttribute_t attribute, const void* data, size_t size);
cusparseStatus_t cusparseLtMatDescGetAttribute(const cusparseLtHandle_t* handle,
                                               const cusparseLtMatDescriptor_t* matrix,
                                               cusparseLtMatDescAttribute_t attribute, void* data, size_t size);

/* Products */

typedef enum CUSPARSELT_AS_INT {
  CUSPARSE_COMPUTE_32I = 0,
  CUSPARSE_COMPUTE_16F = 1, /* summed in fp32 all the same */
  CUSPARSE_COMPUTE_32F = 2
} cusparseComputeType;

typedef enum CUSPARSELT_AS_INT {
  CUSPARSELT_MATMUL_SCALE_NONE = 0,
  CUSPARSELT_MATMUL_MATRIX_SCALE_SCALAR_32F = 1,
  CUSPARSELT_MATMUL_MATRIX_SCALE_VEC32_UE4M3 = 2, /* not supported */
  CUSPARSELT_MATMUL_MATRIX_SCALE_VEC64_UE8M0 = 3  /* not supported */
} cusparseLtMatmulMatrixScale_t;

/* A feature is a row of D if A is structured, and a column if B is. Of ReLU and GeLU, the one set last applies. */
typedef enum CUSPARSELT_AS_INT {
  CUSPARSELT_MATMUL_ACTIVATION_RELU = 0,            /* int32_t: 0 where x <= threshold, else min(x, upper bound) */
  CUSPARSELT_MATMUL_ACTIVATION_RELU_UPPERBOUND = 1, /* float */
  CUSPARSELT_MATMUL_ACTIVATION_RELU_THRESHOLD = 2,  /* float */
  CUSPARSELT_MATMUL_ACTIVATION_GELU = 3,            /* int32_t */
  CUSPARSELT_MATMUL_ACTIVATION_GELU_SCALING = 4,    /* float: multiplies the result of GeLU */
  CUSPARSELT_MATMUL_ALPHA_VECTOR_SCALING = 5,       /* int32_t: alpha is device memory, a float for each feature */
  CUSPARSELT_MATMUL_BETA_VECTOR_SCALING = 6,        /* int32_t: so is beta, which a vector alpha otherwise ignores */
  CUSPARSELT_MATMUL_BIAS_STRIDE = 7,                /* int64_t, in elements, from one batch to the next */
  CUSPARSELT_MATMUL_BIAS_POINTER = 8,               /* void*: a value for each feature, of C's type or else float */
  CUSPARSELT_MATMUL_SPARSE_MAT_POINTER = 9,         /* void*: never read */
  CUSPARSELT_MATMUL_A_SCALE_MODE = 10,              /* each mode is a cusparseLtMatmulMatrixScale_t */
  CUSPARSELT_MATMUL_B_SCALE_MODE = 11,
  CUSPARSELT_MATMUL_C_SCALE_MODE = 12,
  CUSPARSELT_MATMUL_D_SCALE_MODE = 13,
  CUSPARSELT_MATMUL_D_OUT_SCALE_MODE = 14,
  CUSPARSELT_MATMUL_A_SCALE_POINTER = 15, /* each pointer is a void* */
  CUSPARSELT_MATMUL_B_SCALE_POINTER = 16,
  CUSPARSELT_MATMUL_C_SCALE_POINTER = 17,
  CUSPARSELT_MATMUL_D_SCALE_POINTER = 18,
  CUSPARSELT_MATMUL_D_OUT_SCALE_POINTER = 19
} cusparseLtMatmulDescAttribute_t;

cusparseStatus_t cusparseLtMatmulDescriptorInit(const cusparseLtHandle_t* handle, cusparseLtMatmulDescriptor_t* matmul,
                                                cusparseOperation_t op_a, cusparseOperation_t op_b,
                                                const cusparseLtMatDescriptor_t* a, const cusparseLtMatDescriptor_t* b,
                                                const cusparseLtMatDescriptor_t* c, const cusparseLtMatDescriptor_t* d,
                                                cusparseComputeType compute);

cusparseStatus_t cusparseLtMatmulDescSetAttribute(const cusparseLtHandle_t* handle,
                                                  cusparseLtMatmulDescriptor_t* matmul,
                                                  cusparseLtMatmulDescAttribute_t attribute, const void* data,
                                                  size_t size);
cusparseStatus_t cusparseLtMatmulDescGetAttribute(const cusparseLtHandle_t* handle,
                                                  const cusparseLtMatmulDescriptor_t* matmul,
                                                  cusparseLtMatmulDescAttribute_t attribute, void* data, size_t size);

/* The choice of kernel */

typedef enum CUSPARSELT_AS_INT { CUSPARSELT_MATMUL_ALG_DEFAULT = 0 } cusparseLtMatmulAlg_t;

typedef enum CUSPARSELT_AS_INT {
  CUSPARSELT_INVALID_MODE = 0,
  CUSPARSELT_SPLIT_K_MODE_ONE_KERNEL = 1,
  CUSPARSELT_SPLIT_K_MODE_TWO_KERNELS = 2,
  CUSPARSELT_HEURISTIC = 3,
  CUSPARSELT_DATAPARALLEL = 4,
  CUSPARSELT_SPLITK = 5,
  CUSPARSELT_STREAMK = 6
} cusparseLtSplitKMode_t;

/* Each is 4 bytes. The last four are kept and have no effect, since a configuration includes its split. */
typedef enum CUSPARSELT_AS_INT {
  CUSPARSELT_MATMUL_ALG_CONFIG_ID = 0,
  CUSPARSELT_MATMUL_ALG_CONFIG_MAX_ID = 1, /* read only; every id is below it */
  CUSPARSELT_MATMUL_SEARCH_ITERATIONS = 2,
  CUSPARSELT_MATMUL_SPLIT_K = 3,
  CUSPARSELT_MATMUL_SPLIT_K_MODE = 4,
  CUSPARSELT_MATMUL_SPLIT_K_BUFFERS = 5
} cusparseLtMatmulAlgAttribute_t;

cusparseStatus_t cusparseLtMatmulAlgSelectionInit(const cusparseLtHandle_t* handle,
                                                  cusparseLtMatmulAlgSelection_t* selection,
                                                  const cusparseLtMatmulDescriptor_t* matmul,
                                                  cusparseLtMatmulAlg_t algorithm);
cusparseStatus_t cusparseLtMatmulAlgSelectionDestroy(const cusparseLtMatmulAlgSelection_t* selection);

cusparseStatus_t cusparseLtMatmulAlgSetAttribute(const cusparseLtHandle_t* handle,
                                                 cusparseLtMatmulAlgSelection_t* selection,
                                                 cusparseLtMatmulAlgAttribute_t attribute, const void* data,
                                                 size_t size);
cusparseStatus_t cusparseLtMatmulAlgGetAttribute(const cusparseLtHandle_t* handle,
                                                 const cusparseLtMatmulAlgSelection_t* selection,
                                                 cusparseLtMatmulAlgAttribute_t attribute, void* data, size_t size);

/* Plans */

/* A plan serves any number of weights of its shape, on any number of threads at once. It copies the descriptor,
 * but if that has a bias then, each multiply takes the BIAS_POINTER that the descriptor has at the time. */
cusparseStatus_t cusparseLtMatmulPlanInit(const cusparseLtHandle_t* handle, cusparseLtMatmulPlan_t* plan,
                                          const cusparseLtMatmulDescriptor_t* matmul,
                                          const cusparseLtMatmulAlgSelection_t* selection);
cusparseStatus_t cusparseLtMatmulPlanDestroy(const cusparseLtMatmulPlan_t* plan);

/* Always 0. */
cusparseStatus_t cusparseLtMatmulGetWorkspace(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                              size_t* bytes);

/* The structured operand is given compressed. alpha and beta are floats on the host, unless the attributes make them
 * vectors. C may be D, and is not read where beta is 0. The work goes on the first stream, or on the default stream if
 * there is none. */
cusparseStatus_t cusparseLtMatmul(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                  const void* alpha, const void* a, const void* b, const void* beta, const void* c,
                                  void* d, void* workspace, cudaStream_t* streams, int32_t stream_count);

/* Times the kernels, and puts the fastest in the plan and in the selection that the plan was made from. It waits for
 * the stream. D then gets the product, unless that would overwrite the C that it was computed from. */
cusparseStatus_t cusparseLtMatmulSearch(const cusparseLtHandle_t* handle, cusparseLtMatmulPlan_t* plan,
                                        const void* alpha, const void* a, const void* b, const void* beta,
                                        const void* c, void* d, void* workspace, cudaStream_t* streams,
                                        int32_t stream_count);

/* Weights. Each function takes all batches at once, and has a form ending in 2 that needs only the matrix. */

typedef enum CUSPARSELT_AS_INT {
  CUSPARSELT_PRUNE_SPMMA_TILE = 0, /* the heaviest mask of each block whose transpose is sparse too */
  CUSPARSELT_PRUNE_SPMMA_STRIP = 1 /* the largest magnitudes of each group */
} cusparseLtPruneAlg_t;

/* `pruned` may be `dense`. */
cusparseStatus_t cusparseLtSpMMAPrune(const cusparseLtHandle_t* handle, const cusparseLtMatmulDescriptor_t* matmul,
                                      const void* dense, void* pruned, cusparseLtPruneAlg_t method,
                                      cudaStream_t stream);
cusparseStatus_t cusparseLtSpMMAPrune2(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix,
                                       int is_a, cusparseOperation_t op, const void* dense, void* pruned,
                                       cusparseLtPruneAlg_t method, cudaStream_t stream);

/* Writes 0 to `flag`, which is device memory, for a pruned matrix, and 1 for any other. */
cusparseStatus_t cusparseLtSpMMAPruneCheck(const cusparseLtHandle_t* handle, const cusparseLtMatmulDescriptor_t* matmul,
                                           const void* dense, int* flag, cudaStream_t stream);
cusparseStatus_t cusparseLtSpMMAPruneCheck2(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix,
                                            int is_a, cusparseOperation_t op, const void* dense, int* flag,
                                            cudaStream_t stream);

/* No scratch memory is needed, so *scratch_bytes is always 0. */
cusparseStatus_t cusparseLtSpMMACompressedSize(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                               size_t* bytes, size_t* scratch_bytes);
cusparseStatus_t cusparseLtSpMMACompressedSize2(const cusparseLtHandle_t* handle,
                                                const cusparseLtMatDescriptor_t* matrix, size_t* bytes,
                                                size_t* scratch_bytes);

/* Does not check the pattern: a group with too many nonzeros keeps its first ones. */
cusparseStatus_t cusparseLtSpMMACompress(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                         const void* dense, void* compressed, void* scratch, cudaStream_t stream);
cusparseStatus_t cusparseLtSpMMACompress2(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix,
                                          int is_a, cusparseOperation_t op, const void* dense, void* compressed,
                                          void* scratch, cudaStream_t stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#undef CUSPARSELT_AS_INT

#endif
