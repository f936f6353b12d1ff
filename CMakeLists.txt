cmake_minimum_required(VERSION 3.18...4.1)
project(bellpull LANGUAGES CXX)

option(BELLPULL_WERROR "Treat compiler warnings as errors" OFF)
set(BELLPULL_SANITIZE "" CACHE STRING "Build only the threads test, under these sanitizers")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE engine_core)
# Only the kernels decide what is fused: a compiler's choice could differ between two loops that
# must give the same bits.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow
  $<$<BOOL:${BELLPULL_WERROR}>:-Werror>)
target_link_libraries(settings INTERFACE Threads::Threads)

add_library(core STATIC
  engine_core/backends/cpu/attention.cpp
  engine_core/backends/cpu/backend.cpp
  engine_core/backends/cpu/formats.cpp
  engine_core/backends/cpu/matrix.cpp
  engine_core/backends/cpu/products.cpp
  engine_core/backends/cpu/sampler.cpp
  engine_core/model/decoder.cpp
  engine_core/model/mixture.cpp
  engine_core/runtime/expert_cache.cpp
  engine_core/runtime/expert_policy.cpp
  engine_core/runtime/pipeline.cpp
  engine_core/runtime/team.cpp)
target_link_libraries(core PUBLIC settings)

function(add_kernels table)
  add_library(${table} OBJECT engine_core/backends/cpu/kernels/table.cpp)
  target_compile_options(${table} PRIVATE -DBELLPULL_KERNELS=${table} ${ARGN})
  target_link_libraries(${table} PRIVATE settings)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${table}>)
endfunction()

add_kernels(kPortableKernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(kAvx2Kernels -DBELLPULL_AVX2 -mavx2 -mfma -mf16c)
  add_kernels(kAvx512Kernels -DBELLPULL_AVX512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq
    -mavx512vl -mavx512vnni)
endif()

if(BELLPULL_SANITIZE)
  add_executable(threads tests/core/threads.cpp)
  target_link_libraries(threads PRIVATE core)
  set(sanitize -fsanitize=${BELLPULL_SANITIZE} -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE -O1 -g1 ${sanitize})
  target_link_options(settings INTERFACE ${sanitize})
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS engine_core/bindings/module.cpp)
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION bellpull)
