# The library is a set of object libraries, so that each can have its own GPU targets or instruction set, and so that
# the tests can link to what the shared library hides.

# The language standard and the warnings of everything that this project compiles.
add_library(spmul_warnings INTERFACE)
target_compile_features(spmul_warnings INTERFACE cxx_std_20)
target_compile_options(spmul_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall;-Xfatbin=-compress-all>")
if(SPMUL_WERROR)
  target_compile_options(spmul_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()

# What code that includes the library's own headers needs.
add_library(spmul_private INTERFACE)
target_include_directories(spmul_private INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(spmul_private INTERFACE
  spmul_warnings Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
if(SPMUL_HAS_CUDA)
  if(cuda_std_20 IN_LIST CMAKE_CUDA_COMPILE_FEATURES)
    target_compile_features(spmul_private INTERFACE cuda_std_20)
  else() # Debian 12's CMake 3.25.1 is one patch too old to know that nvcc has C++20.
    target_compile_options(spmul_private INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  endif()
  # The static runtime opens the driver on first use, so the library loads where there is none.
  target_link_libraries(spmul_private INTERFACE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()

# spmul_add_part(<name> <source>...) makes the target spmul_<name>.
function(spmul_add_part name)
  add_library(spmul_${name} OBJECT ${ARGN})
  target_link_libraries(spmul_${name} PRIVATE spmul_private)
  set_target_properties(spmul_${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_EXTENSIONS OFF
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  set_property(GLOBAL APPEND PROPERTY SPMUL_OBJECTS $<TARGET_OBJECTS:spmul_${name}>)
endfunction()

# spmul_add_cuda_part(<name> SOURCES <source>... [ARCHITECTURES <architecture>...])
function(spmul_add_cuda_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;ARCHITECTURES")
  if(NOT part_ARCHITECTURES)
    set(part_ARCHITECTURES ${SPMUL_CUDA_ARCHITECTURES})
  endif()
  spmul_add_part(${name} ${part_SOURCES})
  # Two thirds of nvcc's time go into making PTX. These cards run the same instructions as 8.0 or 9.0, and share theirs.
  set(cards 87 100 110 120)
  set(sources 80 90 90 90)
  foreach(card source IN ZIP_LISTS cards sources)
    if(${card}-real IN_LIST part_ARCHITECTURES AND ${source}-real IN_LIST part_ARCHITECTURES)
      list(REMOVE_ITEM part_ARCHITECTURES ${card}-real)
      target_compile_options(spmul_${name} PRIVATE
        "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_${source},code=sm_${card}>")
    endif()
  endforeach()
  set_target_properties(spmul_${name} PROPERTIES CUDA_ARCHITECTURES "${part_ARCHITECTURES}")
endfunction()
