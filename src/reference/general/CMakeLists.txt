spmul_add_part(reference_general backend.cpp)
