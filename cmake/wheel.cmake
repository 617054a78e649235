# What a Python wheel holds beside python/moekit: the library, as one plain file, and the command.
set_property(TARGET moekit_shared PROPERTY VERSION)
set_property(TARGET moekit_shared PROPERTY SOVERSION)
if(APPLE)
  set_property(TARGET moekit_shared PROPERTY SUFFIX .so)
endif()
# The json-c inside must not meet another that the process has loaded.
target_link_options(moekit_shared PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,libjson-c.a>)

# The tests' wheel links the code that another build folder has compiled already.
if(MOEKIT_PREBUILT)
  set(core ${MOEKIT_PREBUILT}/libmoekit_core.a)
  file(CONFIGURE OUTPUT empty.c CONTENT "")
  target_sources(moekit_shared PRIVATE ${PROJECT_BINARY_DIR}/empty.c)
  set_property(TARGET moekit_shared PROPERTY LINK_LIBRARIES
               -Wl,--whole-archive ${core} -Wl,--no-whole-archive ${dependencies} ${CMAKE_DL_LIBS})
  set_property(TARGET moekit_command PROPERTY LINK_LIBRARIES
               ${MOEKIT_PREBUILT}/libmoekit_cli.a ${core} ${dependencies} ${CMAKE_DL_LIBS})
  if(TARGET ggml-moekit)
    set_property(TARGET ggml-moekit PROPERTY LINK_LIBRARIES ${core} ${dependencies} ${CMAKE_DL_LIBS})
  endif()
  target_include_directories(moekit_command PRIVATE cli include src)
  target_compile_definitions(moekit_command PRIVATE
                             $<TARGET_PROPERTY:moekit_objects,INTERFACE_COMPILE_DEFINITIONS>)
endif()

install(TARGETS moekit_shared LIBRARY DESTINATION moekit RUNTIME DESTINATION moekit
        ARCHIVE DESTINATION moekit COMPONENT unwanted EXCLUDE_FROM_ALL)
install(TARGETS moekit_command RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
if(TARGET ggml-moekit) # which installs itself
  add_dependencies(moekit_command ggml-moekit)
endif()

# The licences of the libraries inside travel with their code. Debian and Homebrew keep them here.
foreach(library json-c xxhash)
  find_file(MOEKIT_LICENCE_${library} NAMES copyright COPYING LICENSE NO_DEFAULT_PATH
            NO_CMAKE_FIND_ROOT_PATH PATHS /usr/share/doc/lib${library}-dev
            /opt/homebrew/opt/${library} /usr/local/opt/${library})
  if(MOEKIT_LICENCE_${library})
    install(FILES ${MOEKIT_LICENCE_${library}} DESTINATION ${SKBUILD_METADATA_DIR}/licenses
            RENAME LICENSE.${library})
  endif()
endforeach()
