spmul_add_cuda_part(cuda_structured SOURCES backend.cpp)
