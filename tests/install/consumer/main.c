#include <spmul/spmul.h>
#include <stdio.h>

int main(void) {
  float values[4] = {1, 2, 3, 4};
  const spmul_dense w = {
      .data = values, .bytes = sizeof(values), .type = SPMUL_FP32, .rows = 1, .cols = 4, .col_stride = 1};
  if (spmul_prune(&w, &w, NULL) != SPMUL_SUCCESS) return 1;
  printf("%g %g %g %g\n", values[0], values[1], values[2], values[3]);
  return 0;
}
