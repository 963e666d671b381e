spmul_add_part(api_general checks.cpp engine.cpp forms.cpp import.cpp known_products.cpp matrix.cpp multiply.cpp
  packed.cpp pattern.cpp product.cpp sddmm.cpp sparse.cpp sparse_product.cpp sum.cpp)
