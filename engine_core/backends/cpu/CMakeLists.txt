# The kernels, once for each instruction set.
function(add_kernels table)
  add_library(${table} OBJECT kernels/table.cpp)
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
