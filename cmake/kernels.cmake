# Keeps this architecture's kernels among the sources. A file's suffix names its instruction set,
# and only such files get that set's flags.
function(kernel_flags suffix)
  file(GLOB files CONFIGURE_DEPENDS src/kernels/*/*_${suffix}.c)
  set_source_files_properties(${files} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(MOEKIT_FUZZ) # it is after the readers, and instrumenting the vector kernels takes minutes
  set(processor any)
  add_compile_definitions(MK_PORTABLE_ONLY)
endif()

if(processor MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  kernel_flags(avx2 ${avx2})
  kernel_flags(avx_vnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  kernel_flags(avx512 ${avx512})
  kernel_flags(avx512_vnni ${avx512} -mavx512vnni)
  kernel_flags(avx512_bf16 ${avx512} -mavx512bf16)
  kernel_flags(amx ${avx512} -mavx512vnni) # the tile instructions are assembly, and need no flag
  if(MOEKIT_AVX2_ONLY)
    list(FILTER sources EXCLUDE REGEX "/src/kernels/x86/[^/]*_(avx512[^/]*|avx_vnni|amx)[.]c$")
    set_source_files_properties(src/kernels/kernels.c src/kernels/x86/chains.c
                                PROPERTIES COMPILE_DEFINITIONS MK_AVX2_ONLY)
  endif()
else()
  list(FILTER sources EXCLUDE REGEX "/src/kernels/x86/")
endif()

if(processor MATCHES "aarch64|arm64|ARM64")
  # gcc's first scheduling pass would move all of a step's loads to its start, and spill them.
  set(in_order $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  kernel_flags(neon -march=armv8.2-a+dotprod ${in_order})
  kernel_flags(i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
  kernel_flags(i8mm_bf16 -march=armv8.2-a+dotprod+i8mm+bf16 ${in_order})
else()
  list(FILTER sources EXCLUDE REGEX "/src/kernels/arm/")
endif()
