# The package's extension module. cmake/InstallWheel.cmake lays it out with the libraries.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# With few tokens the host bounds a product, so the module is built for speed and not for size.
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  native/array.cpp
  native/errors.cpp
  native/interpreter.cpp
  native/library.cpp
  native/machine.cpp
  native/module.cpp
  native/product.cpp
  native/products.cpp
  native/quantize.cpp
  native/scratch.cpp
  native/slices.cpp
  native/sparse.cpp
  native/sparse_products.cpp
  native/training.cpp
  native/weights.cpp)
target_link_libraries(_native PRIVATE spmul::spmul spmul_warnings)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)

add_custom_target(spmul_python DEPENDS _native spmul_dropin)
