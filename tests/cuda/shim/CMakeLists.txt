# The CUDA back end's own sources, compiled for the host. This folder's headers hide CUDA's.
set(backend ${PROJECT_SOURCE_DIR}/engine_core/backends/cuda)
file(GLOB kernels CONFIGURE_DEPENDS ${backend}/kernels/*.cu)
file(GLOB sources CONFIGURE_DEPENDS ${backend}/*.cpp)
file(GLOB shim CONFIGURE_DEPENDS *.cpp)

add_library(shim MODULE ${kernels} ${sources} ${shim})
target_include_directories(shim BEFORE PRIVATE .)
target_link_libraries(shim PRIVATE common)
target_compile_options(shim PRIVATE -O1)
target_link_options(shim PRIVATE -fsanitize=alignment,bounds LINKER:--no-undefined)

set(native -O3 $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=native>)
set_source_files_properties(threads.cpp memory.cpp PROPERTIES COMPILE_OPTIONS "${native}")
# With these, memory.cpp is asked about every load and store of a kernel.
set(checked -xc++ -fno-strict-aliasing -Wno-unknown-pragmas -Wno-maybe-uninitialized
  -fsanitize=kernel-address,alignment,bounds -fno-sanitize-recover=alignment,bounds
  --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${checked}")
