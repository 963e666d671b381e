spmul_add_test(cpu_test instruction_set_test.cpp parallel_test.cpp)
