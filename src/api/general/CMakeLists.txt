spmul_add_part(api_general checks.cpp engine.cpp forms.cpp matrix.cpp multiply.cpp packed.cpp pattern.cpp product.cpp sparse.cpp)
