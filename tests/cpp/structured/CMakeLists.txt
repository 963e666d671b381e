spmul_add_test(structured_tests multiply_test.cpp quantize_rows_test.cpp trial.cpp weights_test.cpp)
if(SPMUL_HAS_CUDA)
  target_sources(structured_tests PRIVATE streams_test.cpp)
endif()
