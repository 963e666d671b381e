/* The calls that the Julia package's CUDA.jl extension makes: one-based CSC
 * with 32-bit indices, column-major dense matrices, device pointers and a task's own stream. */
#include <cuda_runtime_api.h>
#include <string.h>

#include "spmul/general.h"

enum { block_bytes = 256, blocks = 8 };

typedef struct Task {
  cudaStream_t stream;
  char* memory;
  spmul_sparse *a, *adjoint, *square;
} Task;

static const spmul_device device = {SPMUL_CUDA, 0};

static spmul_array upload(const Task* task, int block, const void* data, size_t bytes) {
  const spmul_array array = {task->memory + block * block_bytes, bytes};
  cudaMemcpyAsync(array.data, data, bytes, cudaMemcpyHostToDevice, task->stream);
  return array;
}

static int holds(const Task* task, spmul_array array, const void* expected) {
  char found[block_bytes];
  return cudaMemcpyAsync(found, array.data, array.bytes, cudaMemcpyDeviceToHost, task->stream) == cudaSuccess &&
         cudaStreamSynchronize(task->stream) == cudaSuccess && memcmp(found, expected, array.bytes) == 0;
}

static spmul_dense column_major(spmul_array array, int64_t rows, int64_t cols) {
  const spmul_dense dense = {array.data, array.bytes, SPMUL_FP32, device, rows, cols, 1, rows, 1};
  return dense;
}

/* A = [1 0 2; 0 3 0; 4 0 0] */
static const char* wrap(Task* task) {
  const int32_t pointers[] = {1, 3, 4, 5}, rows[] = {1, 3, 2, 1};
  const int64_t values[] = {1, 4, 3, 2};
  spmul_sparse_arrays arrays = {SPMUL_CSC, SPMUL_INT64, SPMUL_INT32, 1, device, 3, 3, 4};
  arrays.row_indices = upload(task, 0, rows, sizeof(rows));
  arrays.col_indices = upload(task, 1, pointers, sizeof(pointers));
  arrays.values = upload(task, 2, values, sizeof(values));
  const spmul_sparse_options options = {sizeof(options), task->stream};
  if (spmul_sparse_create(&arrays, &options, &task->a) != SPMUL_SUCCESS) return spmul_last_error();
  return spmul_sparse_view(task->a, SPMUL_ADJOINT, &task->adjoint) == SPMUL_SUCCESS ? NULL : spmul_last_error();
}

/* Julia computes Int64 times Float32 in Float32, where NumPy would choose Float64. */
static const char* multiply_dense(Task* task) {
  const float x[] = {1, 2, 3, 0.5F, 0, 1}, ones[] = {1, 1, 1, 1, 1, 1};
  const double alpha = 2, beta = 10;
  const spmul_array in = upload(task, 3, x, sizeof(x)), out = upload(task, 4, ones, sizeof(ones));
  const spmul_dense b = column_major(in, 3, 2), d = column_major(out, 3, 2), wide_d = column_major(out, 2, 3);
  const spmul_operand a = {task->a}, a_adjoint = {task->adjoint};
  const spmul_operand dense = {NULL, &b}, dense_transposed = {NULL, &b, SPMUL_TRANSPOSE};
  spmul_general_options options = {sizeof(options), {&alpha, SPMUL_FP64}, {&beta, SPMUL_FP64}};
  options.compute_type = SPMUL_FP32;
  options.stream = task->stream;

  if (spmul_general_multiply(&a, &dense, &d, &options) != SPMUL_SUCCESS) return spmul_last_error();
  if (!holds(task, out, (const float[]){24, 22, 18, 15, 10, 14})) return "mul!(D, A, B, 2, 10) is wrong";
  options.alpha.value = options.beta.value = NULL;
  if (spmul_general_multiply(&a_adjoint, &dense, &d, &options) != SPMUL_SUCCESS) return spmul_last_error();
  if (!holds(task, out, (const float[]){13, 6, 2, 4.5F, 0, 1})) return "A' * B is wrong";
  if (spmul_general_multiply(&dense_transposed, &a, &wide_d, &options) != SPMUL_SUCCESS) return spmul_last_error();
  return holds(task, out, (const float[]){13, 4.5F, 6, 0, 2, 1}) ? NULL : "transpose(B) * A is wrong";
}

static const char* multiply_sparse(Task* task) {
  const spmul_operand a = {task->a};
  spmul_general_options options = {sizeof(options)};
  options.compute_type = SPMUL_INT64;
  options.stream = task->stream;
  if (spmul_general_multiply_to_sparse(&a, &a, &options, &task->square) != SPMUL_SUCCESS) return spmul_last_error();
  spmul_sparse_info info = {sizeof(info)};
  if (spmul_sparse_get_info(task->square, &info) != SPMUL_SUCCESS) return spmul_last_error();
  if (info.entries != 5 || info.layout != SPMUL_CSC) return "A * A has the wrong size or layout";

  const int32_t pointers[] = {1, 3, 4, 6}, rows[] = {1, 3, 2, 1, 3};
  const int64_t values[] = {9, 4, 9, 2, 8}, zeros[5] = {0};
  spmul_sparse_arrays arrays = {SPMUL_CSC, info.type, SPMUL_INT32, 1, device, info.rows, info.cols, info.entries};
  arrays.row_indices = upload(task, 5, zeros, sizeof(rows));
  arrays.col_indices = upload(task, 6, zeros, sizeof(pointers));
  arrays.values = upload(task, 7, zeros, sizeof(values));
  if (spmul_sparse_export(task->square, &arrays, task->stream) != SPMUL_SUCCESS) return spmul_last_error();
  const int is_right = holds(task, arrays.row_indices, rows) && holds(task, arrays.col_indices, pointers) &&
                       holds(task, arrays.values, values);
  return is_right ? NULL : "A * A is wrong";
}

const char* make_the_calls_of_cuda_jl(void) {
  Task task = {0};
  const char* failure = NULL;
  if (cudaStreamCreateWithFlags(&task.stream, cudaStreamNonBlocking) != cudaSuccess ||
      cudaMalloc((void**)&task.memory, blocks * block_bytes) != cudaSuccess) {
    failure = "CUDA gave no stream or memory";
  }
  if (failure == NULL) failure = wrap(&task);
  if (failure == NULL) failure = multiply_dense(&task);
  if (failure == NULL) failure = multiply_sparse(&task);
  /* Finalizers run in any order, so the stream may go first. */
  cudaStreamDestroy(task.stream);
  spmul_sparse_destroy(task.a);
  spmul_sparse_destroy(task.adjoint);
  spmul_sparse_destroy(task.square);
  cudaFree(task.memory);
  return failure;
}
