include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moekit)
install(TARGETS moekit_shared EXPORT moekit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS moekit_command)
install(DIRECTORY include/moekit TYPE INCLUDE PATTERN mpi.h EXCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT moekit NAMESPACE moekit:: FILE moekit-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(moekit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/moekit-config-version.cmake DESTINATION ${package_dir})

# Paths relative to the file itself, so that `cmake --install --prefix` and moving the tree work.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/moekit.pc.in moekit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moekit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
