# Older versions do not know C++20 for nvcc. pip fetches a newer one where it must.
cmake_minimum_required(VERSION 3.26...4.1)
project(bellpull LANGUAGES CXX)

option(BELLPULL_WERROR "Treat compiler warnings as errors" OFF)
set(BELLPULL_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO where nvcc is found")
option(BELLPULL_TESTING "Also build bellpull._testing, which tests and benchmarks use" OFF)
option(BELLPULL_SHIM "Build the CUDA back end for the host, for the tests, and not the module" OFF)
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

# What the CUDA back end, which is a library of its own, needs too.
file(GLOB common CONFIGURE_DEPENDS engine_core/formats/*.cpp engine_core/model/sampling.cpp
  engine_core/model/dry.cpp engine_core/runtime/thread_pool.cpp)
add_library(common STATIC ${common})
target_link_libraries(common PUBLIC settings)

file(GLOB sources CONFIGURE_DEPENDS engine_core/backends/cpu/*.cpp engine_core/model/*.cpp
  engine_core/runtime/*.cpp)
list(REMOVE_ITEM sources ${common})
add_library(core STATIC ${sources})
target_link_libraries(core PUBLIC common)
add_subdirectory(engine_core/backends/cpu)

if(BELLPULL_SANITIZE)
  add_executable(threads tests/core/threads.cpp)
  target_link_libraries(threads PRIVATE core)
  set(sanitize -fsanitize=${BELLPULL_SANITIZE} -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE -O1 -g1 ${sanitize})
  target_link_options(settings INTERFACE ${sanitize})
  return()
endif()

if(BELLPULL_CUDA)
  add_subdirectory(engine_core/backends/cuda)
endif()
if(BELLPULL_SHIM)
  add_subdirectory(tests/cuda/shim)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
file(GLOB bindings CONFIGURE_DEPENDS engine_core/bindings/*.cpp)
# What depends on Python's version is in the nanobind-backend package, so one build serves them all.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS ${bindings})
target_link_libraries(_core PRIVATE core ${CMAKE_DL_LIBS})
install(TARGETS _core LIBRARY DESTINATION bellpull)

if(BELLPULL_TESTING)
  file(GLOB testing CONFIGURE_DEPENDS testing/native/*.cpp)
  nanobind_add_module(_testing BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS ${testing})
  target_link_libraries(_testing PRIVATE core)
  add_dependencies(_testing _core)
  install(TARGETS _testing LIBRARY DESTINATION bellpull)
endif()
