# The GPU kernels, embedded in the library: as OpenCL source, and as CUDA binaries if there is nvcc.
option(MOEKIT_CUDA "Compile the CUDA kernels if nvcc is found" ON)
set(MOEKIT_CUDA_ARCHITECTURES 75 80 86 89 90 100 120 CACHE STRING
    "The compute capabilities that get native code, of those that nvcc knows")
find_program(MOEKIT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)

file(GLOB kernel_headers CONFIGURE_DEPENDS src/format/constants.h src/gpu/kernels/*.h
     src/gpu/cuda/*.cuh src/gpu/cuda/contract.h)
set(gpu_folder ${PROJECT_BINARY_DIR}/gpu)

# Adds mk_NAME_program to the library, with the bytes of FILE, or with none.
function(embed_program name file)
  set(bytes "")
  if(file)
    set(bytes ".incbin \\\"${file}\\\"\\n")
    target_sources(moekit_objects PRIVATE ${file})
  endif()
  configure_file(cmake/gpu_program.c.in ${gpu_folder}/${name}_program.c @ONLY)
  set_source_files_properties(${gpu_folder}/${name}_program.c PROPERTIES OBJECT_DEPENDS "${file}")
  target_sources(moekit_objects PRIVATE ${gpu_folder}/${name}_program.c)
endfunction()

# The portable kernels' files include nothing. OpenCL gets them joined, in the order of portable.cu.
set(files dialect_opencl contract bf16 common reduce decode rows gemv warp_tile gemm sort scores
          top_k residual wrapper combine)
list(TRANSFORM files REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/gpu/kernels/\\1.h")
list(INSERT files 1 ${PROJECT_SOURCE_DIR}/src/format/constants.h)
add_custom_command(OUTPUT ${gpu_folder}/opencl.txt DEPENDS ${files} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -E cat ${files} > ${gpu_folder}/opencl.txt)
embed_program(opencl ${gpu_folder}/opencl.txt)

set(architectures "")
if(MOEKIT_CUDA AND MOEKIT_NVCC)
  execute_process(COMMAND ${MOEKIT_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture ${MOEKIT_CUDA_ARCHITECTURES})
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
endif()

# The sources differ only at sm_80 and sm_90, so later cards share those two's PTX. The newest PTX is
# embedded too, for the driver to compile on cards that came after this nvcc.
function(cuda_targets name result)
  set(targets "")
  foreach(ptx 75 80 90)
    set(codes "")
    foreach(architecture ${architectures})
      if((ptx EQUAL 75 AND architecture LESS 80 AND name STREQUAL portable)
         OR (ptx EQUAL 80 AND architecture GREATER_EQUAL 80 AND architecture LESS 90)
         OR (ptx EQUAL 90 AND architecture GREATER_EQUAL 90))
        list(APPEND codes sm_${architecture})
      endif()
    endforeach()
    if(codes)
      list(JOIN codes "," codes)
      list(APPEND targets "-gencode=arch=compute_${ptx},code=[${codes}]")
    endif()
  endforeach()
  if(targets)
    list(GET targets -1 newest)
    string(REGEX REPLACE "arch=([a-z_0-9]+),.*" "arch=\\1,code=\\1" newest "${newest}")
    list(APPEND targets ${newest})
  endif()
  if(name STREQUAL wgmma)
    set(targets "")
    if(90 IN_LIST architectures)
      set(targets -gencode=arch=compute_90a,code=sm_90a)
    endif()
  endif()
  set(${result} "${targets}" PARENT_SCOPE)
endfunction()

foreach(name wgmma mma portable gemv routing pack)
  cuda_targets(${name} targets)
  set(binary "")
  if(targets)
    set(binary ${gpu_folder}/${name}.fatbin)
    add_custom_command(
      OUTPUT ${binary}
      COMMAND ${CMAKE_COMMAND} -DNVCC=${MOEKIT_NVCC} -DSOURCE=src/gpu/cuda/${name}.cu
              "-DTARGETS=${targets}" -DOUTPUT=${binary} -P cmake/compile_cuda.cmake
      DEPENDS src/gpu/cuda/${name}.cu ${kernel_headers} cmake/compile_cuda.cmake
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
      VERBATIM)
  else()
    file(REMOVE ${gpu_folder}/${name}.fatbin ${gpu_folder}/${name}.fatbin.log)
  endif()
  embed_program(${name} "${binary}")
endforeach()
target_link_libraries(moekit_objects PUBLIC ${CMAKE_DL_LIBS})
