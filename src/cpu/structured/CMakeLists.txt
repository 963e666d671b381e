spmul_add_part(cpu_structured backend.cpp multiply.cpp prune.cpp quantize_rows.cpp training.cpp formats/quantized.cpp
  formats/two_four.cpp ../simd/avx2.cpp ../simd/avx512.cpp ../simd/avx512_panels.cpp ../simd/portable.cpp)
# The kernels' buffers are larger than a guard page, which a stack that is too small must not let them step over.
target_compile_options(spmul_cpu_structured PRIVATE -fstack-clash-protection)
