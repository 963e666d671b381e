spmul_add_part(cpu fork.cpp instruction_set.cpp parallel.cpp)
add_subdirectory(structured)
add_subdirectory(general)
