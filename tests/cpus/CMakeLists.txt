# The AVX-512 and AVX-VNNI sources again, over SIMDe's imitations of their intrinsics. Linked before
# the library, these objects take the place of its own.
set(kernels ${PROJECT_SOURCE_DIR}/src/kernels)
file(GLOB imitated CONFIGURE_DEPENDS ${kernels}/x86/*_avx512.c ${kernels}/x86/*_vnni.c
     ${kernels}/x86/*_bf16.c)
add_library(simde_kernels OBJECT ${imitated} ${kernels}/cpu.c)
set_source_files_properties(${imitated} PROPERTIES COMPILE_OPTIONS "${avx2};-O1;-Wno-psabi")
target_compile_definitions(simde_kernels PRIVATE MK_SIMDE)
target_include_directories(simde_kernels SYSTEM PRIVATE ${MOEKIT_SIMDE})
target_link_libraries(simde_kernels PRIVATE moekit_core)

add_executable(moekit_simde ${PROJECT_SOURCE_DIR}/cli/main.c)
target_link_libraries(moekit_simde PRIVATE simde_kernels moekit_cli)

add_custom_target(simde_programs DEPENDS moekit_simde)
foreach(name activations bf16_dots kernels train_matmuls)
  add_executable(test_${name}_simde ../c/test_${name}.c)
  target_link_libraries(test_${name}_simde PRIVATE simde_kernels test_support)
  add_dependencies(simde_programs test_${name}_simde)
endforeach()
