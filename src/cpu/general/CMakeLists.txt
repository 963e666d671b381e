spmul_add_part(cpu_general backend.cpp checking_product.cpp combine.cpp convert.cpp dense_kernels.cpp dense_product.cpp elements.cpp
  import.cpp in_place.cpp indices.cpp pieces.cpp sampling.cpp sparse_product.cpp)
# GCC makes no vector loop of a comparison that might trap.
set_source_files_properties(dense_kernels.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
# A row's accumulator depends on the scratch budget, and its bits must not.
set_source_files_properties(sparse_product.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
