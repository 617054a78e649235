find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC support.c disk_model.c variants.c)
target_link_libraries(test_support PUBLIC moekit_cli PkgConfig::cmocka)
# cmocka hands every test a state, which these have no use for.
target_compile_options(test_support INTERFACE -Wno-unused-parameter)

add_custom_target(c_tests)
foreach(name activations bf16_dots cache cache_faults cache_files codebooks cpu division kernels layer
        mlp mlp_saving opencl_search ops os packing resident residual resources slots spec stages
        threads train train_losses train_matmuls train_tape variants weights)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  add_dependencies(c_tests test_${name})
  add_test(NAME ${name} COMMAND test_${name})
endforeach()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64" AND NOT WIN32) # it forks
  add_executable(test_tiles test_tiles.c)
  target_link_libraries(test_tiles PRIVATE test_support)
  add_dependencies(c_tests test_tiles)
  add_test(NAME tiles COMMAND test_tiles)
endif()
target_sources(test_train PRIVATE train_support.c)
target_sources(test_train_tape PRIVATE train_support.c)
target_link_options(test_cache_faults PRIVATE LINKER:--wrap=mk_read_at,--wrap=mk_read_direct_at
                    LINKER:--wrap=mk_pages_free,--wrap=mk_pages_resize)
target_link_options(test_codebooks PRIVATE LINKER:--wrap=mk_free_memory)
target_link_options(test_mlp_saving PRIVATE LINKER:--wrap=mk_sync_stream,--wrap=mk_sync_folder
                    LINKER:--wrap=mk_rename,--wrap=mk_exchange_paths,--wrap=mk_safetensors_add)
target_link_options(test_opencl_search PRIVATE LINKER:--wrap=mk_library_open,--wrap=mk_library_symbol)
target_link_options(test_resources PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=mk_map_memory)
if(WIN32) # OpenMP and winpthreads are linked in, and their allocations would be made to fail too
  set_tests_properties(resources PROPERTIES DISABLED ON)
endif()
target_link_options(test_division PRIVATE LINKER:--wrap=mk_team_run,--wrap=mk_team_loop)
add_test(NAME threads_adapting COMMAND test_threads adapting)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_executable(test_system test_system.c)
  target_link_libraries(test_system PRIVATE test_support)
  add_dependencies(c_tests test_system)
  add_test(NAME system COMMAND test_system)
  add_test(NAME system_pinned COMMAND test_system)
  set_tests_properties(system_pinned PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)
  set_tests_properties(system system_pinned PROPERTIES RESOURCE_LOCK mock-system)
endif()

add_executable(replay_primitives replay_primitives.c)
target_link_libraries(replay_primitives PRIVATE moekit::moekit json-c::json-c m)
target_compile_definitions(replay_primitives PRIVATE _GNU_SOURCE)
target_compile_options(replay_primitives PRIVATE -Wno-unused-parameter)
