spmul_add_part(core error.cpp log.cpp)
add_subdirectory(general)
