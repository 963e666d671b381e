spmul_add_part(cpu backend.cpp parallel.cpp)
