spmul_add_part(api_structured multiply.cpp plan.cpp product_check.cpp quantize.cpp training.cpp weights.cpp)
