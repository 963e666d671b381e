# The component `python`, as a wheel holds it. The package's folder is also a prefix to build C and C++ against.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
set(staging ${PROJECT_BINARY_DIR}/wheel)

# A wheel holds no links. So a library goes in once, under the name that the loader asks for, and `-l` finds a linker
# script that names it.
function(spmul_install_in_wheel target name folder)
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} RENAME lib${name}.so.0 ${in_wheel})
  file(CONFIGURE OUTPUT ${staging}/lib${name}.so CONTENT "INPUT(lib${name}.so.0)\n")
  install(FILES ${staging}/lib${name}.so DESTINATION ${folder} ${in_wheel})
endfunction()

install(TARGETS _native LIBRARY DESTINATION spmul ${in_wheel})

spmul_install_in_wheel(spmul spmul spmul/lib)
install(DIRECTORY include/spmul DESTINATION spmul/include ${in_wheel})

spmul_install_in_wheel(spmul_dropin cusparseLt spmul/lib/spmul-dropin)
install(FILES compat/cusparselt/include/cusparseLt.h DESTINATION spmul/lib/spmul-dropin ${in_wheel})

install(FILES cmake/spmulWheelConfig.cmake DESTINATION spmul/lib/cmake/spmul RENAME spmulConfig.cmake ${in_wheel})
install(FILES ${PROJECT_BINARY_DIR}/spmulConfigVersion.cmake DESTINATION spmul/lib/cmake/spmul ${in_wheel})

set(pkgconfig_to_include ../../include)
configure_file(cmake/spmul.pc.in ${staging}/spmul.pc @ONLY)
install(FILES ${staging}/spmul.pc DESTINATION spmul/lib/pkgconfig ${in_wheel})
