spmul_add_part(cpu backend.cpp fork.cpp instruction_set.cpp multiply.cpp parallel.cpp quantized.cpp strip.cpp weights.cpp
  vector/avx2.cpp vector/avx512.cpp vector/portable.cpp)
# The kernels' buffers are larger than a guard page, which a stack that is too small must not let them step over.
target_compile_options(spmul_cpu PRIVATE -fstack-clash-protection)
add_subdirectory(general)
spmul_add_part(cpu_quantize quantize_rows.cpp)
