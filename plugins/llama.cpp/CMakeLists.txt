# The plug-in, its launcher and the library that the launcher preloads, side by side in one folder.
set(folder ${PROJECT_BINARY_DIR}/llama.cpp)

file(GLOB plugin_sources CONFIGURE_DEPENDS *.c)
add_library(ggml-moekit MODULE ${plugin_sources})
target_include_directories(ggml-moekit PRIVATE ${PROJECT_SOURCE_DIR}/include)
# moekit goes inside, unexported, and its private headers stay out of reach. ggml is not linked. The
# host keeps pointers into the plug-in, so it is never unloaded.
target_link_libraries(ggml-moekit PRIVATE $<LINK_ONLY:moekit_core> OpenMP::OpenMP_C ${CMAKE_DL_LIBS} m)
target_link_options(ggml-moekit PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)

add_library(moekit-preload MODULE launcher/preload.c)
target_link_libraries(moekit-preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(ggml-moekit moekit-preload)
configure_file(launcher/with-moekit ${folder}/with-moekit COPYONLY)

set_target_properties(ggml-moekit moekit-preload PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder}
                      COMPILE_DEFINITIONS _GNU_SOURCE)

if(SKBUILD)
  install(TARGETS ggml-moekit moekit-preload DESTINATION ${SKBUILD_DATA_DIR}/libexec/moekit)
  install(PROGRAMS launcher/with-moekit DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
