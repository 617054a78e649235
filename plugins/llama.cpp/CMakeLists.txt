cmake_minimum_required(VERSION 3.21)
project(ggml-moekit LANGUAGES C DESCRIPTION "moekit as a back end of llama.cpp")

set(LLAMA_CPP "" CACHE PATH "The source tree of the llama.cpp that will load the plug-in")
set(GGML_VERSION "" CACHE STRING "The host's ggml version, if it is not the tree's")
set(MOEKIT_BUILD "" CACHE PATH "A build folder of moekit to link from, in place of compiling it again")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(ggml ${LLAMA_CPP}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "LLAMA_CPP must name a llama.cpp source tree, but '${LLAMA_CPP}' has no "
                      "ggml/src/ggml-backend-impl.h")
endif()
if(NOT GGML_VERSION)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml}/CMakeLists.txt)
  file(STRINGS ${ggml}/CMakeLists.txt parts REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM parts REPLACE "[^0-9]" "")
  list(JOIN parts . GGML_VERSION)
endif()

add_subdirectory(../.. moekit EXCLUDE_FROM_ALL)
find_package(OpenMP REQUIRED COMPONENTS C)
set(moekit $<LINK_ONLY:moekit_core>)
if(MOEKIT_BUILD)
  find_package(Threads REQUIRED)
  find_package(json-c CONFIG REQUIRED)
  get_target_property(dependencies moekit_objects INTERFACE_LINK_LIBRARIES)
  set(moekit ${MOEKIT_BUILD}/libmoekit_core.a ${dependencies})
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ggml-moekit MODULE ${sources})
set_target_properties(ggml-moekit PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden)
target_include_directories(ggml-moekit SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_include_directories(ggml-moekit PRIVATE ../../include)
target_compile_definitions(ggml-moekit PRIVATE _GNU_SOURCE BUILT_FOR_GGML="${GGML_VERSION}")
get_directory_property(library_options DIRECTORY ../.. COMPILE_OPTIONS)
target_compile_options(ggml-moekit PRIVATE ${library_options})

# moekit goes inside, unexported, and its private headers stay out of reach. ggml is not linked:
# its symbols come from the program that loads the plug-in.
target_link_libraries(ggml-moekit PRIVATE ${moekit} OpenMP::OpenMP_C m)
target_link_options(ggml-moekit PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS ggml-moekit DESTINATION .)
install(PROGRAMS with-moekit DESTINATION .)
