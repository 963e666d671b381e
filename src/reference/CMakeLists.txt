spmul_add_part(reference structured.cpp)
add_subdirectory(general)
