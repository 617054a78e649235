# Settings for Windows, where the compiler is MinGW's gcc.
if(NOT CMAKE_C_COMPILER_ID STREQUAL GNU)
  message(FATAL_ERROR "On Windows, moekit is built with MinGW's gcc, such as MSYS2's for UCRT64")
endif()

# gcc aligns the stack to only 16 bytes here, but spills vector registers as if it were aligned to
# their size. So the assembler turns every aligned move into an unaligned one.
add_compile_options(-Wa,-muse-unaligned-vector-move)
# MinGW's isnan() and isfinite() would set this warning off for every double.
add_compile_options(-Wno-float-conversion)
add_compile_definitions(_WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN _FILE_OFFSET_BITS=64
                        __USE_MINGW_ANSI_STDIO=1)

# Every file needs only Windows' own libraries. GCC's OpenMP goes inside, where the one that torch
# or llama.cpp brings cannot take it for a second copy of itself.
set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
add_link_options(-static)

# Its waits go through src/os/windows/openmp_waits.c. Nothing else refers to that file, so one of its
# symbols is asked for.
set(system_link_options LINKER:--undefined=__wrap_sem_wait)
foreach(name sem_init sem_destroy sem_post sem_wait sem_trywait sem_getvalue pthread_mutex_lock)
  list(APPEND system_link_options LINKER:--wrap=${name})
endforeach()
set(system_libraries synchronization)

# Threads get the stack that the program's header names. This is Linux's size.
string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--stack,8388608")
