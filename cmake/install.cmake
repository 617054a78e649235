include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moekit)
install(TARGETS moekit_shared EXPORT moekit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS moekit_command)
install(DIRECTORY include/moekit TYPE INCLUDE PATTERN mpi.h EXCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT moekit NAMESPACE moekit:: FILE moekit-targets.cmake DESTINATION ${package_dir})
install(FILES cmake/moekit-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(moekit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/moekit-config-version.cmake DESTINATION ${package_dir})

add_library(moekit_static STATIC $<TARGET_OBJECTS:moekit_objects>)
add_library(moekit::static ALIAS moekit_static)
target_link_libraries(moekit_static PRIVATE ${dependencies} ${CMAKE_DL_LIBS})
target_link_options(moekit_static INTERFACE ${system_link_options})
target_include_directories(moekit_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(moekit_static PROPERTIES OUTPUT_NAME moekit EXPORT_NAME static)
add_dependencies(moekit_shared moekit_static) # so that `make` builds all that is installed
install(TARGETS moekit_static EXPORT moekit-static INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT moekit-static NAMESPACE moekit:: FILE moekit-static-targets.cmake
        DESTINATION ${package_dir})

# Paths relative to the file itself, so that `cmake --install --prefix` and moving the tree work.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/moekit.pc.in moekit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moekit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
