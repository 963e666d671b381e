spmul_add_cuda_part(cuda_general SOURCES
  assemble.cu
  backend.cpp
  convert.cu
  dense_product.cu
  memory.cpp
  primitives.cu
  spgemm.cu
  spgemm_pattern.cu
  spgemm_sliced.cu
  spgemm_values.cu
  spmm.cu
  spmv.cu)
target_compile_options(spmul_cuda_general PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
