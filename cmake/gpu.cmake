# The GPU kernels, embedded in the library: as OpenCL source, and as a CUDA binary if there is nvcc.
option(MOEKIT_CUDA "Compile the CUDA kernels if nvcc is found" ON)
find_program(MOEKIT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)

# Kernel files include nothing. A program is a dialect and these, in this order.
set(kernel_files contract common reduce decode rows few warp_tile tile sort route streams combine)
list(TRANSFORM kernel_files REPLACE "(.+)" "src/gpu/kernels/\\1.h")

function(embed_kernels dialect compiler)
  set(files src/gpu/kernels/dialect_${dialect}.h src/format/constants.h ${kernel_files})
  set(output ${PROJECT_BINARY_DIR}/gpu/${dialect}_program.c)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DDIALECT=${dialect} "-DFILES=${files}" -DNVCC=${compiler}
            -DOUTPUT=${output} -P cmake/embed_kernels.cmake
    DEPENDS ${files} cmake/embed_kernels.cmake
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    VERBATIM)
  target_sources(moekit_objects PRIVATE ${output})
endfunction()

set(cuda_compiler "")
if(MOEKIT_CUDA AND MOEKIT_NVCC)
  set(cuda_compiler ${MOEKIT_NVCC})
endif()
embed_kernels(opencl "")
embed_kernels(cuda "${cuda_compiler}")
target_link_libraries(moekit_objects PUBLIC ${CMAKE_DL_LIBS})
