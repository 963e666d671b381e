spmul_add_test(structured_tests
  arguments_test.cpp fuzz_test.cpp layers_test.cpp multiply_test.cpp quantize_rows_test.cpp trial.cpp weights_test.cpp
  training_test.cpp ../../core/structured/layout_test.cpp)
spmul_add_test(quantized_tests quantized_test.cpp)
if(SPMUL_HAS_CUDA)
  target_sources(structured_tests PRIVATE ../../cuda/structured/choice_test.cpp ../../cuda/structured/streams_test.cpp)
endif()
