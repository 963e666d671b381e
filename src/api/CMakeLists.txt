spmul_add_part(api base.cpp boundary.cpp multiply.cpp operand.cpp plan.cpp product_check.cpp weights.cpp)
add_subdirectory(general)
