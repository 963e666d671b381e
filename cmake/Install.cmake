# What `cmake --install` lays out: the library, its headers, and files for find_package and pkg-config.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/spmul)
install(TARGETS spmul EXPORT spmul LIBRARY INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/spmul TYPE INCLUDE)
install(EXPORT spmul NAMESPACE spmul:: FILE spmulConfig.cmake DESTINATION ${config_folder})

# The interface only grows, so any later release will do.
write_basic_package_version_file(spmulConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/spmulConfigVersion.cmake DESTINATION ${config_folder})

# Paths are relative to the file itself, so that `--prefix` and moving the installation both work.
file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/spmul.pc.in spmul.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/spmul.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
