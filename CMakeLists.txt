cmake_minimum_required(VERSION 3.25)

file(STRINGS include/spmul/base.h version_lines REGEX "^#define SPMUL_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)
set(parent_has_cxx ${CMAKE_CXX_COMPILER_LOADED})
project(spmul VERSION ${version} LANGUAGES C CXX)

set(SPMUL_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for wherever nvcc is found")
option(SPMUL_OPENMP "Use OpenMP threads where the compiler has them" ON)
option(SPMUL_TESTS "Build the C and C++ tests and examples" OFF)
option(SPMUL_PYTHON "Build the Python extension" OFF)
option(SPMUL_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/FindToolchains.cmake)
include(cmake/Parts.cmake)

add_subdirectory(src)
add_subdirectory(compat/cusparselt)
include(cmake/Install.cmake)

if(SPMUL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
  if(SPMUL_HAS_CUDA)
    add_subdirectory(bench)
  endif()
endif()

if(SPMUL_PYTHON)
  add_subdirectory(python)
  include(cmake/InstallWheel.cmake)
endif()
