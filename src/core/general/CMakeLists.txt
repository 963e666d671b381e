spmul_add_part(core_general buffer.cpp csr.cpp types.cpp)
