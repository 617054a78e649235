add_library(duel STATIC duel.c)
target_link_libraries(duel PUBLIC moekit_cli)

foreach(name formats residual)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE duel)
endforeach()

if(MOEKIT_GGML)
  add_executable(versus_ggml versus_ggml.c ggml_peer.c random_gguf.c)
  target_include_directories(versus_ggml SYSTEM PRIVATE ${MOEKIT_GGML}/include)
  target_link_directories(versus_ggml PRIVATE ${MOEKIT_GGML}/lib)
  target_link_libraries(versus_ggml PRIVATE duel ggml-cpu ggml-base)
endif()
