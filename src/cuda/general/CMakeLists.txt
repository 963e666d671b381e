spmul_add_cuda_part(cuda_general SOURCES backend.cpp)
