spmul_add_part(core error.cpp log.cpp)
