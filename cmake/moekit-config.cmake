# moekit::moekit is the shared library, which needs nothing else. The component `static` gives
# moekit::static, and finds what a program must link beside it.
include(${CMAKE_CURRENT_LIST_DIR}/moekit-targets.cmake)

foreach(moekit_component ${moekit_FIND_COMPONENTS})
  if(NOT moekit_component STREQUAL "static")
    set(moekit_FOUND FALSE)
    set(moekit_NOT_FOUND_MESSAGE "moekit has no component '${moekit_component}', only 'static'")
    return()
  endif()
  include(CMakeFindDependencyMacro)
  enable_language(C) # for OpenMP's C runtime, in a project of C++ alone
  find_dependency(OpenMP COMPONENTS C)
  find_dependency(Threads)
  find_dependency(json-c CONFIG)
  include(${CMAKE_CURRENT_LIST_DIR}/moekit-static-targets.cmake)
endforeach()
