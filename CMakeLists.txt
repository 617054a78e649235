cmake_minimum_required(VERSION 3.21)
project(moekit VERSION 0.1.0 LANGUAGES C DESCRIPTION "The Mixture-of-Experts layer as a C library")

option(MOEKIT_TESTS "Build the tests, examples and benchmarks" OFF)
option(MOEKIT_WERROR "Treat warnings as errors" OFF)
option(MOEKIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(MOEKIT_FUZZ "Build the libFuzzer targets (clang only)" OFF)
set(MOEKIT_GGML "" CACHE PATH "Where ggml is installed, to build the benchmark against it")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Contraction would let the compiler round one copy of a loop differently from another.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math
                    -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion)
# Instrumented loops do not vectorise, which clang would report for each `omp simd`.
add_compile_options($<$<C_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
if(MOEKIT_WERROR)
  add_compile_options(-Werror)
endif()
if(MOEKIT_SANITIZE OR MOEKIT_FUZZ)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(MK_SANITIZED)
endif()
if(MOEKIT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)
find_package(json-c CONFIG REQUIRED)
# A wheel carries json-c inside it.
set(json $<IF:$<BOOL:${SKBUILD}>,json-c::json-c-static,json-c::json-c>)
set(dependencies OpenMP::OpenMP_C Threads::Threads ${json} m)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(FILTER sources EXCLUDE REGEX "/src/kernels/x86/")
endif()
file(GLOB avx2_sources src/kernels/x86/*_avx2.c)
set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")

add_library(moekit_objects OBJECT ${sources})
target_include_directories(moekit_objects PUBLIC include src)
target_compile_definitions(moekit_objects PUBLIC _GNU_SOURCE MK_VERSION="${PROJECT_VERSION}")
target_link_libraries(moekit_objects PUBLIC ${dependencies})

# The same code with its internals in reach, for the command, the tests and the benchmarks.
add_library(moekit_core STATIC)
target_link_libraries(moekit_core PUBLIC moekit_objects)

add_library(moekit_shared SHARED)
add_library(moekit::moekit ALIAS moekit_shared)
target_link_libraries(moekit_shared PRIVATE moekit_objects)
target_include_directories(moekit_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(moekit_shared PROPERTIES OUTPUT_NAME moekit EXPORT_NAME moekit
                      VERSION ${PROJECT_VERSION} SOVERSION 0)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c)
list(FILTER cli_sources EXCLUDE REGEX "/cli/main.c$")
add_library(moekit_cli STATIC ${cli_sources})
target_include_directories(moekit_cli PUBLIC cli)
target_link_libraries(moekit_cli PUBLIC moekit_core)

add_executable(moekit_command cli/main.c)
target_link_libraries(moekit_command PRIVATE moekit_cli)
set_target_properties(moekit_command PROPERTIES OUTPUT_NAME moekit)

if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
endif()

if(MOEKIT_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
if(MOEKIT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
