spmul_add_part(api base.cpp boundary.cpp operand.cpp)
add_subdirectory(structured)
add_subdirectory(general)
