# The sources above AVX2 again, over SIMDe's imitations of their intrinsics and a model of AMX's
# tiles. Linked before the library, these objects take the place of its own.
set(kernels ${PROJECT_SOURCE_DIR}/src/kernels)
set(model -include ${CMAKE_CURRENT_SOURCE_DIR}/tile_model.h)
file(GLOB imitated CONFIGURE_DEPENDS ${kernels}/x86/*_avx512.c ${kernels}/x86/*_vnni.c
     ${kernels}/x86/*_bf16.c ${kernels}/x86/*_amx.c)
add_library(simde_kernels OBJECT ${imitated} ${kernels}/cpu.c tile_model.c)
set_source_files_properties(tile_model.c PROPERTIES COMPILE_OPTIONS "${avx2}")
target_compile_options(simde_kernels PRIVATE ${model})
set_source_files_properties(${imitated} PROPERTIES COMPILE_OPTIONS "${avx2};-O1;-Wno-psabi")
target_compile_definitions(simde_kernels PRIVATE MK_SIMDE mk_request_tiles=model_request_tiles)
target_include_directories(simde_kernels SYSTEM PRIVATE ${MOEKIT_SIMDE})
target_link_libraries(simde_kernels PRIVATE moekit_core)

add_executable(moekit_simde ${PROJECT_SOURCE_DIR}/cli/main.c)
target_link_libraries(moekit_simde PRIVATE simde_kernels moekit_cli)

add_custom_target(simde_programs DEPENDS moekit_simde)
foreach(name activations bf16_dots codebooks kernels train_matmuls)
  add_executable(test_${name}_simde ../c/test_${name}.c)
  target_link_libraries(test_${name}_simde PRIVATE simde_kernels test_support)
  add_dependencies(simde_programs test_${name}_simde)
endforeach()
target_link_options(test_codebooks_simde PRIVATE LINKER:--wrap=mk_free_memory)

# This one is about the real instructions, on a machine that has them.
add_executable(test_tile_model test_tile_model.c tile_model.c)
target_link_libraries(test_tile_model PRIVATE test_support)
target_include_directories(test_tile_model PRIVATE ../c)

add_executable(test_tiles_simde ../c/test_tiles.c)
target_compile_definitions(test_tiles_simde PRIVATE MK_SIMDE)
target_compile_options(test_tiles_simde PRIVATE ${model})
target_link_libraries(test_tiles_simde PRIVATE simde_kernels test_support)
add_dependencies(simde_programs test_tile_model test_tiles_simde)
