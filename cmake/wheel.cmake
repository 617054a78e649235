# What a Python wheel holds beside python/moekit: the library, as one plain file, and the command.
set_property(TARGET moekit_shared PROPERTY VERSION)
set_property(TARGET moekit_shared PROPERTY SOVERSION)
set_property(TARGET moekit_shared PROPERTY SUFFIX .so)
# The json-c inside must not meet another that the process has loaded.
target_link_options(moekit_shared PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS moekit_shared LIBRARY DESTINATION moekit)
install(TARGETS moekit_command RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
# json-c's licence travels with its code. This is where Debian and Ubuntu keep it.
install(FILES /usr/share/doc/libjson-c-dev/copyright OPTIONAL
        DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME LICENSE.json-c)
