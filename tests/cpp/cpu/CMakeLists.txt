spmul_add_test(cpu_test epilogue_test.cpp instruction_set_test.cpp multiply_test.cpp operands.cpp parallel_test.cpp
  weights_test.cpp)
