find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC support.c disk_model.c variants.c)
target_link_libraries(test_support PUBLIC moekit_cli PkgConfig::cmocka)
# cmocka hands every test a state, which these have no use for.
target_compile_options(test_support INTERFACE -Wno-unused-parameter)

add_custom_target(c_tests)
foreach(name activations bf16_dots cache cache_faults cache_files codebooks cpu division kernels layer
        mlp mlp_saving ops resident residual resources slots spec stages system threads train train_losses
        train_matmuls train_tape variants weights)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  add_dependencies(c_tests test_${name})
  add_test(NAME ${name} COMMAND test_${name})
endforeach()
target_sources(test_train PRIVATE train_support.c)
target_sources(test_train_tape PRIVATE train_support.c)
target_link_options(test_cache_faults PRIVATE LINKER:--wrap=pread,--wrap=munmap,--wrap=mremap)
target_link_options(test_codebooks PRIVATE LINKER:--wrap=mk_free_memory)
target_link_options(test_mlp_saving PRIVATE
                    LINKER:--wrap=fsync,--wrap=rename,--wrap=renameat2,--wrap=mk_safetensors_add)
target_link_options(test_resources PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=mmap)
target_link_options(test_division PRIVATE LINKER:--wrap=mk_team_run,--wrap=mk_team_loop)
add_test(NAME threads_adapting COMMAND test_threads adapting)
add_test(NAME system_pinned COMMAND test_system)
set_tests_properties(system_pinned PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)
set_tests_properties(system system_pinned PROPERTIES RESOURCE_LOCK mock-system)

add_executable(replay_primitives replay_primitives.c)
target_link_libraries(replay_primitives PRIVATE moekit::moekit json-c::json-c m)
target_compile_definitions(replay_primitives PRIVATE _GNU_SOURCE)
target_compile_options(replay_primitives PRIVATE -Wno-unused-parameter)
