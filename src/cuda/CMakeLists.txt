if(NOT SPMUL_HAS_CUDA)
  spmul_add_part(cuda_absent absent.cpp)
  return()
endif()

spmul_add_cuda_part(cuda_runtime SOURCES runtime.cpp)
list(JOIN SPMUL_CUDA_ARCHITECTURES " " names)
target_compile_definitions(spmul_cuda_runtime PRIVATE "SPMUL_ARCHITECTURE_NAMES=\"${names} 90a-real\"")

add_subdirectory(structured)
add_subdirectory(general)
