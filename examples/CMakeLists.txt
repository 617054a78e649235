# A project of its own, to show how an installed moekit is found.
cmake_minimum_required(VERSION 3.21)
project(moekit_examples C)

if(NOT TARGET moekit::moekit)
  find_package(moekit 0.1 REQUIRED)
endif()

foreach(example run_layer own_weights digits)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE moekit::moekit)
endforeach()
target_link_libraries(digits PRIVATE m)

if(PROJECT_IS_TOP_LEVEL)
  find_package(moekit-mpi 0.1 QUIET)
endif()
if(TARGET moekit::mpi)
  add_executable(ranks ranks.c)
  target_link_libraries(ranks PRIVATE moekit::mpi)
endif()
