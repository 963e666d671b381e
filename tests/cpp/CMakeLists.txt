find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(STATUS "spmul: GoogleTest is not installed (Debian has it as libgtest-dev), so downloading 1.14")
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest SYSTEM
    URL https://github.com/google/googletest/archive/f8d7d77c06936315286eb55f8de22cd23c188571.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()
include(GoogleTest)

# spmul_add_test(<name> <source>...) makes the program <name>, which sees the library's internals.
# Tests that need a GPU have Gpu in their suite's name.
function(spmul_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE spmul_internals GTest::gtest_main)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_compile_definitions(${name} PRIVATE SPMUL_HAS_CUDA=$<BOOL:${SPMUL_HAS_CUDA}>)
  target_compile_options(${name} PRIVATE -O1)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
endfunction()

add_subdirectory(cpu)
add_subdirectory(api/structured)
add_subdirectory(api/general)
add_subdirectory(dropin)
