spmul_add_part(cpu backend.cpp fork.cpp instruction_set.cpp multiply.cpp parallel.cpp strip.cpp weights.cpp
  vector/avx2.cpp vector/avx512.cpp vector/portable.cpp)
add_subdirectory(general)
spmul_add_part(cpu_quantize quantize_rows.cpp)
