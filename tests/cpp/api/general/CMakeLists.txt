spmul_add_test(general_tests arguments_test.cpp cases_test.cpp entries.cpp pointer_types_test.cpp products_test.cpp
  values_test.cpp ../../cuda/general/tiling_test.cpp)
if(SPMUL_HAS_CUDA)
  target_sources(general_tests PRIVATE ../../cuda/general/cuda_jl_calls.c ../../cuda/general/gpu_test.cpp
    ../../cuda/general/tensor_cores/choice_test.cpp ../../cuda/general/tensor_cores/kernel_test.cpp)
endif()
