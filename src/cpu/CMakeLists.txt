spmul_add_part(cpu backend.cpp fork.cpp instruction_set.cpp multiply.cpp parallel.cpp)
add_subdirectory(general)
spmul_add_part(cpu_quantize quantize_rows.cpp)
