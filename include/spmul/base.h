/* What every part of the C interface shares: statuses, element types, devices, dense matrices and the log. */
#ifndef SPMUL_BASE_H
#define SPMUL_BASE_H

#include <stddef.h>
#include <stdint.h>

#define SPMUL_VERSION_MAJOR 0
#define SPMUL_VERSION_MINOR 2
#define SPMUL_VERSION_PATCH 0

#define SPMUL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Enumerations travel as int32_t, so that a value from a later release is an error and not undefined behaviour. */

typedef int32_t spmul_status;
enum {
  SPMUL_SUCCESS = 0,
  SPMUL_ERROR_ARGUMENT = 1, /* a wrong shape, stride, size, pointer or option */
  SPMUL_ERROR_TYPE = 2,     /* element types that the operation or the card does not support */
  SPMUL_ERROR_PATTERN = 3,  /* a weight that is not pruned */
  SPMUL_ERROR_DEVICE = 4,   /* a missing or failing GPU, or operands on different devices */
  SPMUL_ERROR_MEMORY = 5,
  SPMUL_ERROR_INTERNAL = 6
};

/* The message of this thread's latest failed call. It stays valid until the thread's next failure. */
SPMUL_API const char* spmul_last_error(void);

typedef int32_t spmul_type;
enum {
  SPMUL_BOOL = 1, /* one byte */
  SPMUL_INT8 = 2,
  SPMUL_INT16 = 3,
  SPMUL_INT32 = 4,
  SPMUL_INT64 = 5,
  SPMUL_UINT8 = 6,
  SPMUL_UINT16 = 7,
  SPMUL_UINT32 = 8,
  SPMUL_UINT64 = 9,
  SPMUL_FP8_E4M3 = 10, /* the OCP form, with no infinities */
  SPMUL_FP8_E5M2 = 11,
  SPMUL_FP16 = 12,
  SPMUL_BF16 = 13,
  SPMUL_FP32 = 14,
  SPMUL_FP64 = 15,
  SPMUL_COMPLEX64 = 16,
  SPMUL_COMPLEX128 = 17
};

typedef int32_t spmul_device_kind;
enum { SPMUL_CPU = 0, SPMUL_CUDA = 1 };

/* As a device index: the calling thread's current CUDA device. */
enum { SPMUL_CURRENT_DEVICE = -1 };

typedef struct spmul_device {
  spmul_device_kind kind;
  int32_t index; /* ignored for the CPU */
} spmul_device;

/* A cudaStream_t. NULL is the legacy default stream. Work on the CPU ignores it and is complete on return. */
typedef void* spmul_stream;

/* A matrix, or a batch of them, in the caller's memory. Element (b, r, c) lies
 * b * batch_stride + r * row_stride + c * col_stride elements from data. Strides may be negative, and zero in inputs.
 */
typedef struct spmul_dense {
  void* data;
  size_t bytes; /* the memory available, counted from the element with the lowest address */
  spmul_type type;
  spmul_device device;
  int64_t rows, cols;
  int64_t row_stride, col_stride;
  int64_t batches; /* 0 and 1 both mean a single matrix */
  int64_t batch_stride;
} spmul_dense;

/* The library's release, as major * 10000 + minor * 100 + patch. */
SPMUL_API int32_t spmul_version(void);

typedef struct spmul_build_info {
  size_t struct_size;
  int32_t cuda_toolkit;           /* as major * 1000 + minor * 10; 0 in a build without CUDA */
  int32_t cuda_driver;            /* likewise; 0 when there is no driver */
  int32_t cuda_devices;           /* 0 when there is no usable GPU */
  int32_t cpu_threads;            /* how many threads a large call from this thread would use */
  const char* cuda_architectures; /* what the kernels were compiled for */
  const char* cpu_kernels;        /* the instruction set in use */
} spmul_build_info;

SPMUL_API spmul_status spmul_get_build_info(spmul_build_info* info);

typedef struct spmul_gpu_info {
  size_t struct_size;
  char name[256];
  int32_t compute_capability; /* as major * 10 + minor */
  int32_t multiprocessors;
  size_t memory_bytes;
} spmul_gpu_info;

/* Without such a GPU, the error says what is missing: CUDA in the build, the driver or the card. */
SPMUL_API spmul_status spmul_get_gpu_info(int32_t index, spmul_gpu_info* info);

typedef int32_t spmul_log_level;
enum { SPMUL_LOG_OFF = 0, SPMUL_LOG_ERROR = 1, SPMUL_LOG_WARNING = 2, SPMUL_LOG_INFO = 3 };

typedef void (*spmul_log_callback)(spmul_log_level level, const char* message, void* user_data);

/* Sends messages up to `level` to `callback`, on the thread that caused them; a null callback means stderr. Until this
 * is called, the variable SPMUL_LOG (off, error, warning or info) sets the level, and the default is off. */
SPMUL_API spmul_status spmul_set_log(spmul_log_level level, spmul_log_callback callback, void* user_data);

#ifdef __cplusplus
}
#endif

#endif
