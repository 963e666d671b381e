spmul_add_part(api_general checks.cpp matrix.cpp multiply.cpp product.cpp sparse.cpp)
