# These need a device or the emulator, so only the targets of rules.mk build and run them.
add_custom_target(gpu_tests)
add_custom_target(emulated_tests)

function(add_gpu_test group name)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${name} PRIVATE ../c)
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(${group} ${name})
endfunction()

add_library(device_tests OBJECT EXCLUDE_FROM_ALL main.c device_support.c test_experts.c
            test_routing.c test_residual.c test_host.c test_cuda_kernels.c cached_model.c test_cache.c
            test_cache_faults.c test_cache_overlap.c)
target_include_directories(device_tests PRIVATE ../c)
target_link_libraries(device_tests PRIVATE test_support)
add_gpu_test(gpu_tests test_device $<TARGET_OBJECTS:device_tests> opencl_declarations.c)

if(MOEKIT_CUDA AND MOEKIT_NVCC)
  file(REAL_PATH ${MOEKIT_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_path(MOEKIT_CUDA_HEADERS cuda.h HINTS ${nvcc_folder}/../include REQUIRED)
  target_sources(test_device PRIVATE cuda_declarations.c)
  target_include_directories(test_device SYSTEM PRIVATE ${MOEKIT_CUDA_HEADERS})
endif()

# The mock has the driver's soname, so that dlopen() finds it loaded.
enable_language(CXX)
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(mock_cuda SHARED EXCLUDE_FROM_ALL emulator/mock.c ${emulator_sources})
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                      CXX_STANDARD 17 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated-cuda)
target_include_directories(mock_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(mock_cuda PRIVATE _GNU_SOURCE)
target_link_libraries(mock_cuda PRIVATE boost_context Threads::Threads)
target_link_options(mock_cuda INTERFACE LINKER:--no-as-needed)

# Kernels read memory through whichever type suits the load, and mix signed and unsigned as GPU code
# does. -O1 compiles their many instances in half the time.
target_compile_options(mock_cuda PRIVATE -O1 -fno-strict-aliasing -fno-semantic-interposition
                       -Wno-unused-parameter -Wno-conversion)
set_source_files_properties(emulator/warp.cpp emulator/hopper.cpp emulator/block.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)

add_gpu_test(emulated_tests test_emulated $<TARGET_OBJECTS:device_tests> emulator/programs.c)
add_gpu_test(emulated_tests test_cuda_driver test_cuda_driver.c emulator/programs.c)
add_executable(emulated_command EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/cli/main.c emulator/programs.c)
set_target_properties(emulated_command PROPERTIES OUTPUT_NAME moekit
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated-cuda)
target_link_libraries(emulated_command PRIVATE moekit_cli)
foreach(program test_emulated test_cuda_driver emulated_command)
  target_link_libraries(${program} PRIVATE mock_cuda)
endforeach()
