/* Prunes a weight, compresses it and multiplies by it, on the CPU. */
#include <spmul/spmul.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 2, INPUTS = 8, TOKENS = 1 };

static void check(spmul_status status) {
  if (status == SPMUL_SUCCESS) return;
  fprintf(stderr, "spmul: %s\n", spmul_last_error());
  exit(EXIT_FAILURE);
}

static spmul_dense row_major(float* data, int64_t rows, int64_t cols) {
  return (spmul_dense){.data = data,
                       .bytes = rows * cols * sizeof(float),
                       .type = SPMUL_FP32,
                       .rows = rows,
                       .cols = cols,
                       .row_stride = cols,
                       .col_stride = 1};
}

int main(void) {
  float weight_values[FEATURES * INPUTS] = {1, 2, 3, 4, 8, 7, 6, 5, -1, -2, -3, -4, 1, 0, 0, 0};
  float x_values[TOKENS * INPUTS] = {1, 1, 1, 1, 1, 1, 1, 1};
  float bias_values[FEATURES] = {100, 200};
  float y_values[TOKENS * FEATURES];
  const spmul_dense weight = row_major(weight_values, FEATURES, INPUTS), x = row_major(x_values, TOKENS, INPUTS);
  const spmul_dense bias = row_major(bias_values, 1, FEATURES), y = row_major(y_values, TOKENS, FEATURES);

  spmul_packed packed = {.type = SPMUL_FP32, .rows = FEATURES, .cols = INPUTS};
  check(spmul_packed_bytes(&packed, &packed.bytes));
  packed.data = malloc(packed.bytes);
  check(spmul_prune(&weight, &weight, NULL));
  check(spmul_compress(&weight, &packed, NULL, NULL));

  spmul_multiply_options options = spmul_multiply_defaults();
  options.bias = &bias;
  options.activation.kind = SPMUL_RELU;
  check(spmul_linear(&x, &packed, &y, &options));

  printf("y = [%g, %g]\n", y_values[0], y_values[1]);
  free(packed.data);
  return 0;
}
