spmul_add_cuda_part(cuda_bitmap SOURCES backend.cpp choice.cpp pack.cu)
spmul_add_cuda_part(cuda_bitmap_sm90 SOURCES kernel.cu ARCHITECTURES 90a-real)
