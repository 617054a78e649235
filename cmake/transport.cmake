# A cluster's transport: the one module that links with MPI, which the rest loads by name. Its source
# is installed too, so that a package that was built without MPI can get it from one mpicc command.
set(MOEKIT_MPI AUTO CACHE STRING "Build the MPI part: ON, OFF, or AUTO where MPI is found")
if(MOEKIT_MPI STREQUAL "AUTO")
  if(NOT CMAKE_CROSSCOMPILING AND NOT MOEKIT_FUZZ)
    find_package(MPI 3.0 QUIET COMPONENTS C)
  endif()
elseif(MOEKIT_MPI)
  find_package(MPI 3.0 REQUIRED COMPONENTS C)
endif()

set(transport_dir libexec/moekit)
set(transport_built ${PROJECT_BINARY_DIR}/${transport_dir})
if(SKBUILD)
  set(transport_dir ${SKBUILD_DATA_DIR}/${transport_dir})
endif()
foreach(file transport.c transport.h)
  configure_file(src/cluster/transport/${file} ${transport_built}/${file} COPYONLY)
  install(FILES src/cluster/transport/${file} DESTINATION ${transport_dir})
endforeach()

if(MOEKIT_MPI AND MPI_FOUND)
  add_library(moekit_transport MODULE src/cluster/transport/transport.c)
  target_link_libraries(moekit_transport PRIVATE MPI::MPI_C)
  set_target_properties(moekit_transport PROPERTIES PREFIX lib SUFFIX .so
                        LIBRARY_OUTPUT_DIRECTORY ${transport_built} INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(moekit_command moekit_transport)
  install(TARGETS moekit_transport DESTINATION ${transport_dir})
else()
  file(REMOVE ${transport_built}/libmoekit_transport.so) # an earlier build's
endif()
