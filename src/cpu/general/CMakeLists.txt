spmul_add_part(cpu_general backend.cpp)
