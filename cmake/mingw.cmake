# Builds for Windows with Debian's MinGW. CMAKE_FIND_ROOT_PATH holds what scripts/windows-libraries
# has built.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc)
# This compiler's default is the old msvcrt.dll. Python and llama.cpp use the Universal C Runtime,
# and only a library that shares it sees the environment variables that they set.
set(CMAKE_C_FLAGS_INIT "-specs=\"${CMAKE_CURRENT_LIST_DIR}/ucrt.specs\"")
# Debian's winpthreads was compiled for msvcrt.dll, which has this one function under another name.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT -Wl,-u,__intrinsic_setjmpex,--defsym=_setjmp=__intrinsic_setjmpex)
endforeach()
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CMAKE_FIND_ROOT_PATH)
set(ENV{PKG_CONFIG_LIBDIR} ${CMAKE_FIND_ROOT_PATH}/lib/pkgconfig)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)
