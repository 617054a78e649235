# Joins FILES into one program of a DIALECT and writes it to OUTPUT as a C array. CUDA goes through
# NVCC first, and is empty without it. Builds that share $MOEKIT_KERNEL_CACHE compile it only once.
get_filename_component(folder ${OUTPUT} DIRECTORY)
set(text "")
foreach(file ${FILES})
  file(READ ${file} part)
  string(APPEND text "#line 1 \"${file}\"\n${part}")
endforeach()
set(program ${folder}/kernels.${DIALECT})
file(WRITE ${program} "${text}")

if(DIALECT STREQUAL cuda AND NVCC)
  set(flags -x cu -fatbin -Xptxas -v -Xfatbin -compress-all
            "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]")
  execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE version)
  string(SHA1 key "${version}${flags}${text}")
  set(kept ${folder}/${key})
  if(DEFINED ENV{MOEKIT_KERNEL_CACHE})
    set(kept $ENV{MOEKIT_KERNEL_CACHE}/${key})
  endif()
  file(LOCK ${kept}.lock)
  if(NOT EXISTS ${kept}.log)
    file(MAKE_DIRECTORY ${kept}.steps)
    execute_process(COMMAND ${NVCC} ${flags} ${program} -o ${kept}.fatbin -keep -keep-dir ${kept}.steps
                    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(failed)
      message(FATAL_ERROR "nvcc failed; -DMOEKIT_CUDA=OFF builds without it.\n${log}")
    endif()
    file(RENAME ${kept}.steps/kernels.ptx ${kept}.ptx)
    file(REMOVE_RECURSE ${kept}.steps)
    file(WRITE ${kept}.log "${log}")
  endif()
  file(COPY_FILE ${kept}.log ${folder}/ptxas.log) # the tests read these two
  file(COPY_FILE ${kept}.ptx ${folder}/kernels.ptx)
  set(program ${kept}.fatbin)
elseif(DIALECT STREQUAL cuda)
  file(WRITE ${program} "")
  file(REMOVE ${folder}/ptxas.log)
endif()

file(SIZE ${program} size)
file(READ ${program} bytes HEX)
string(REGEX REPLACE "(................................)" "\\1\n" bytes "${bytes}")
string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${bytes}")
file(WRITE ${OUTPUT} "#include \"gpu/driver.h\"
_Alignas(16) static const unsigned char bytes[] = {\n${bytes}0};
const struct mk_program mk_${DIALECT}_program = {bytes, ${size}};\n")
