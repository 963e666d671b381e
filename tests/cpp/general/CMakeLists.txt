spmul_add_test(general_tests arguments_test.cpp cases_test.cpp entries.cpp products_test.cpp tiling_test.cpp)
if(SPMUL_HAS_CUDA)
  target_sources(general_tests PRIVATE cuda_jl_calls.c gpu_test.cpp)
endif()
