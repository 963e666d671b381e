spmul_add_part(reference structured.cpp)
