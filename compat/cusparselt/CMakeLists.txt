# libcusparseLt.so.0. It lives in a folder of its own, one below libspmul, so that no loader finds it by accident.
add_library(spmul_dropin SHARED
  src/attributes.cpp
  src/descriptors.cpp
  src/library.cpp
  src/log.cpp
  src/mark.cpp
  src/multiply.cpp
  src/native.cpp
  src/plan.cpp
  src/weights.cpp)
add_dependencies(spmul_dropin spmul)
target_include_directories(spmul_dropin PRIVATE include src/toolkit ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(spmul_dropin PRIVATE spmul_warnings Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(spmul_dropin PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined LINKER:--gc-sections)
set_target_properties(spmul_dropin PROPERTIES
  OUTPUT_NAME cusparseLt
  SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:spmul>/spmul-dropin
  CXX_EXTENSIONS OFF
  CXX_VISIBILITY_PRESET hidden)

if(SPMUL_HAS_CUDA)
  target_sources(spmul_dropin PRIVATE src/gpu.cu)
  target_compile_options(spmul_dropin PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  target_link_libraries(spmul_dropin PRIVATE CUDA::cudart_static)
  set_target_properties(spmul_dropin PROPERTIES CUDA_ARCHITECTURES "${SPMUL_CUDA_ARCHITECTURES}")
else()
  target_sources(spmul_dropin PRIVATE src/gpu_absent.cpp)
endif()

# Preloading must not bring the system's C++ runtime in ahead of a newer one that the program has, as conda's do.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ SPMUL_HAS_STATIC_LIBSTDCXX)
if(SPMUL_HAS_STATIC_LIBSTDCXX)
  target_link_options(spmul_dropin PRIVATE -static-libstdc++ -static-libgcc)
endif()

include(GNUInstallDirs)
install(TARGETS spmul_dropin LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/spmul-dropin)
install(FILES include/cusparseLt.h DESTINATION ${CMAKE_INSTALL_LIBDIR}/spmul-dropin)
