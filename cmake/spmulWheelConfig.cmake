# find_package(spmul) for the copy in the Python package. The file that CMake exports names the library by its full
# version, which a wheel does not have.
if(NOT TARGET spmul::spmul)
  get_filename_component(_spmul_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(spmul::spmul SHARED IMPORTED)
  set_target_properties(spmul::spmul PROPERTIES
    IMPORTED_LOCATION "${_spmul_prefix}/lib/libspmul.so.0"
    IMPORTED_SONAME libspmul.so.0
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "${_spmul_prefix}/include")
  unset(_spmul_prefix)
endif()
