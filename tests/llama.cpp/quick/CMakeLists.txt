# llama.cpp's libraries in the least time to compile. The tests' models are so small that they do
# not miss the optimiser. Never time this build.
cmake_minimum_required(VERSION 3.18)
set(CMAKE_BUILD_TYPE None CACHE STRING "")
project(quick_llama C CXX)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
add_compile_options(-w)
add_subdirectory(${LLAMA_CPP} llama EXCLUDE_FROM_ALL)

# Most of the time goes to the same headers and templates again and again, so the sources are joined
# into three units. Files whose static names collide must be in different ones.
function(join unit)
  list(TRANSFORM ARGN PREPEND ${LLAMA_CPP}/src/)
  file(GLOB sources ${ARGN})
  set_source_files_properties(${sources} TARGET_DIRECTORY llama
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${unit})
endfunction()
set_target_properties(llama PROPERTIES UNITY_BUILD_MODE GROUP)
join(core *.cpp)
join(models models/*.cpp)
join(colliding llama-graph.cpp models/glm5-next.cpp models/modern-bert.cpp)
