spmul_add_cuda_part(cuda_general SOURCES
  assemble.cu
  backend.cpp
  convert.cu
  dense_product.cu
  memory.cpp
  primitives.cu
  repack.cu
  sddmm.cu
  spgemm/masked.cu
  spgemm/spgemm.cu
  spgemm/pattern.cu
  spgemm/sliced.cu
  spgemm/values.cu
  spmm.cu
  spmv.cu)
target_compile_options(spmul_cuda_general PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
add_subdirectory(tensor_cores)
