# The CUDA back end's own sources, compiled for the host. This folder's headers hide CUDA's.
add_library(shim_runtime OBJECT async.cpp machine.cpp memory.cpp streams.cpp threads.cpp)
target_include_directories(shim_runtime BEFORE PUBLIC .)
target_link_libraries(shim_runtime PUBLIC settings)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(shim_runtime PRIVATE -march=native)  # for its conversions of halves
endif()

# With these, memory.cpp is asked about every load and store.
target_compile_options(shim_runtime INTERFACE -O1 -fno-strict-aliasing
  -fsanitize=kernel-address,alignment,bounds -fno-sanitize-recover=alignment,bounds
  --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
target_link_options(shim_runtime INTERFACE -fsanitize=alignment,bounds LINKER:--no-undefined)

set(backend ${PROJECT_SOURCE_DIR}/engine_core/backends/cuda)
file(GLOB sources CONFIGURE_DEPENDS ${backend}/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ${backend}/kernels/*.cu)
set_source_files_properties(${kernels} ../mistakes.cu PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-xc++;-Wno-unknown-pragmas;-Wno-maybe-uninitialized")
add_library(shim MODULE ${sources} ${kernels})
target_link_libraries(shim PRIVATE shim_runtime common)
add_executable(mistakes ../mistakes.cu)
target_link_libraries(mistakes PRIVATE shim_runtime)
