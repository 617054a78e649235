# The optional MPI part: libmoekit_mpi, and the program that `moekit` becomes under a launcher.
if(NOT MOEKIT_MPI OR NOT MPI_FOUND)
  file(REMOVE ${PROJECT_BINARY_DIR}/moekit-mpi) # or `moekit` would start an earlier build's
  return()
endif()

file(GLOB mpi_sources CONFIGURE_DEPENDS src/mpi/*.c)
add_library(moekit_mpi_objects OBJECT ${mpi_sources})
target_link_libraries(moekit_mpi_objects PUBLIC moekit_objects MPI::MPI_C)

# It reaches into the pass, so it holds all of libmoekit and stands in its place.
add_library(moekit_mpi SHARED)
add_library(moekit::mpi ALIAS moekit_mpi)
target_link_libraries(moekit_mpi PRIVATE moekit_mpi_objects moekit_objects PUBLIC MPI::MPI_C)
target_include_directories(moekit_mpi INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(moekit_mpi PROPERTIES EXPORT_NAME mpi VERSION ${PROJECT_VERSION} SOVERSION 0)

file(GLOB mpi_cli_sources CONFIGURE_DEPENDS cli/mpi/*.c)
add_executable(moekit_mpi_command cli/main.c ${mpi_cli_sources})
target_compile_definitions(moekit_mpi_command PRIVATE MK_WITH_MPI)
target_link_libraries(moekit_mpi_command PRIVATE moekit_mpi_objects moekit_cli)
set_target_properties(moekit_mpi_command PROPERTIES OUTPUT_NAME moekit-mpi)

# The two programs must never be of different ages.
add_dependencies(moekit_command moekit_mpi_command moekit_mpi)

# A package of its own, so that users of moekit alone need no MPI.
set(mpi_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moekit-mpi)
set_target_properties(moekit_mpi moekit_mpi_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS moekit_mpi EXPORT moekit-mpi INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS moekit_mpi_command)
install(FILES include/moekit/mpi.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/moekit)
install(EXPORT moekit-mpi NAMESPACE moekit:: FILE moekit-mpi-targets.cmake
        DESTINATION ${mpi_package_dir})
install(FILES cmake/moekit-mpi-config.cmake DESTINATION ${mpi_package_dir})
install(FILES ${PROJECT_BINARY_DIR}/moekit-config-version.cmake DESTINATION ${mpi_package_dir}
        RENAME moekit-mpi-config-version.cmake)
configure_file(cmake/moekit-mpi.pc.in moekit-mpi.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moekit-mpi.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
