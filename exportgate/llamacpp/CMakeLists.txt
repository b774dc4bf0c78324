# Builds llama.cpp's library and our bridge to it, and none of its programs. building.py sets LLAMA_CPP.
cmake_minimum_required(VERSION 3.21)
project(bridge C CXX)

set(BUILD_SHARED_LIBS ON)
# llama.cpp puts its own libraries there.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
else()
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()

# A build that a CI job has cached may next run on another CPU.
set(GGML_NATIVE OFF CACHE BOOL "")
# A worker has PyTorch's OpenMP already, with settings that would slow ggml down.
set(GGML_OPENMP OFF CACHE BOOL "")
set(GGML_METAL OFF CACHE BOOL "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
add_subdirectory(${LLAMA_CPP} llama.cpp EXCLUDE_FROM_ALL)

# All the arithmetic is in ggml. The library above it only lays out graphs, and is most of the time of a build.
set(LLAMA_OPTIMISATION -O1 CACHE STRING "The compiler's option for all but ggml")
target_compile_options(llama PRIVATE ${LLAMA_OPTIMISATION})
target_precompile_headers(
    llama PRIVATE <algorithm> <functional> <map> <memory> <set> <sstream> <string> <unordered_map> <vector>
)

add_library(bridge SHARED bridge.cpp)
target_compile_features(bridge PRIVATE cxx_std_17)
target_link_libraries(bridge PRIVATE llama ggml ggml-base)
