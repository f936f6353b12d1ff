# The kernels, once for each instruction set.
function(add_kernels set table)
  add_library(${set} OBJECT kernels/multiply.cpp kernels/table.cpp)
  target_compile_options(${set} PRIVATE -DBELLPULL_SET=${set} -DBELLPULL_KERNELS=${table} ${ARGN})
  target_link_libraries(${set} PRIVATE settings)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${set}>)
endfunction()

add_kernels(portable kPortableKernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 kAvx2Kernels -DBELLPULL_AVX2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 kAvx512Kernels -DBELLPULL_AVX512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw
    -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon kNeonKernels -DBELLPULL_NEON -march=armv8.2-a+dotprod)
endif()
