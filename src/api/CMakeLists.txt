add_subdirectory(general)
spmul_add_part(api base.cpp boundary.cpp multiply.cpp operand.cpp plan.cpp product_check.cpp quantize.cpp weights.cpp)
