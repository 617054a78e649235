# These need an OpenCL device, so only `make test-gpu` builds and runs them.
add_custom_target(gpu_tests)

function(add_gpu_test name)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${name} PRIVATE ../c)
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(gpu_tests ${name})
endfunction()

add_gpu_test(test_device main.c device_support.c test_products.c test_routing.c test_streams.c
             test_host.c opencl_declarations.c)

if(MOEKIT_CUDA AND MOEKIT_NVCC)
  file(REAL_PATH ${MOEKIT_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_path(MOEKIT_CUDA_HEADERS cuda.h HINTS ${nvcc_folder}/../include REQUIRED)

  # It has the driver's soname, so that dlopen() finds it loaded.
  add_library(mock_cuda SHARED EXCLUDE_FROM_ALL cuda/mock.c)
  set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default)
  target_include_directories(mock_cuda SYSTEM PUBLIC ${MOEKIT_CUDA_HEADERS})
  target_compile_options(mock_cuda PRIVATE -Wno-unused-parameter)
  add_gpu_test(test_cuda_driver cuda/test_driver.c cuda/declarations.c)
  target_link_libraries(test_cuda_driver PRIVATE mock_cuda)
endif()
