#include <cusparseLt.h>

int main() {
  cusparseLtHandle_t handle;
  return cusparseLtInit(&handle) == CUSPARSE_STATUS_SUCCESS ? 0 : 1;
}
