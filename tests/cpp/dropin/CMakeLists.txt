# A client of the shared library, which must not see spmul's internals.
add_executable(dropin_test fuzz_test.cpp)
target_include_directories(dropin_test PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp
  ${PROJECT_SOURCE_DIR}/compat/cusparselt/include ${PROJECT_SOURCE_DIR}/compat/cusparselt/src/toolkit)
target_link_libraries(dropin_test PRIVATE spmul_dropin spmul_warnings GTest::gtest_main)
target_compile_options(dropin_test PRIVATE -O1)
gtest_discover_tests(dropin_test DISCOVERY_MODE PRE_TEST)
