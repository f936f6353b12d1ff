# libbellpull_cuda.so, with the CUDA runtime linked in: at run time it needs the driver alone.
find_program(BELLPULL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
elseif(NOT CMAKE_CUDA_COMPILER AND BELLPULL_NVCC)
  set(CMAKE_CUDA_COMPILER ${BELLPULL_NVCC})
endif()

# An nvcc that is too old, or that refuses this C++ compiler, must not stop a build for the CPU.
set(problem "nvcc was not found")
if(CMAKE_CUDA_COMPILER)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/probe.cu "#include <span>\nstd::span<int> probe;\n")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -arch=sm_80 -ptx probe.cu
    WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE why)
  set(problem "")
  if(failed)
    set(problem "${CMAKE_CUDA_COMPILER} cannot compile C++20; CUDA 12 or newer is needed. ${why}")
  endif()
endif()
if(problem AND BELLPULL_CUDA STREQUAL AUTO)
  message(STATUS "Building without CUDA: ${problem}")
  return()
elseif(problem)
  message(FATAL_ERROR "BELLPULL_CUDA is ON, but ${problem}")
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE gpus ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" gpus "${gpus}")
  # Machine code for Hopper and the GPUs that are here, and PTX for the driver to compile.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-virtual 90-virtual 90-real)
  foreach(gpu IN LISTS gpus)
    string(REGEX REPLACE "[.\n]" "" gpu "${gpu}")
    if(gpu GREATER_EQUAL 75 AND known MATCHES "compute_${gpu}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${gpu}-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
endif()
# Only 90a has Hopper's warpgroups. Its PTX would run on nothing else, so that stays 90.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90-real;90-virtual")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" 90a-real)
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
add_library(cuda_kernels OBJECT ${kernels})
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_include_directories(cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR}/engine_core)
# As on the CPU, only the kernels decide what is fused.
target_compile_options(cuda_kernels PRIVATE --fmad=false --expt-relaxed-constexpr
  "$<$<BOOL:${BELLPULL_WERROR}>:--Werror=all-warnings;--ptxas-options=--warn-on-spills>")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(bellpull_cuda MODULE ${sources} $<TARGET_OBJECTS:cuda_kernels>)
target_link_libraries(bellpull_cuda PRIVATE common CUDA::cudart_static)
set_target_properties(bellpull_cuda PROPERTIES LINKER_LANGUAGE CXX)
# Its runtime must not be mixed up with another in the process, such as PyTorch's.
target_link_options(bellpull_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
install(TARGETS bellpull_cuda LIBRARY DESTINATION bellpull)
