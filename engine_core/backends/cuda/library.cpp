#include "backends/cuda/library.h"

#include "backends/cuda/kernels.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/runtime.h"

namespace bellpull::cuda {
namespace {

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::vector<Gpu> gpus() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  if (driver == 0) throw std::runtime_error("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice) return {};
  if (error == cudaErrorInsufficientDriver) {
    throw std::runtime_error(
        "the NVIDIA driver is for CUDA " + version_name(driver) + ", and Bellpull was built with " +
        version_name(CUDART_VERSION) +
        "; update the driver, or install Bellpull again with an older toolkit");
  }
  check(error);
  std::vector<Gpu> found;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp p{};
    check(cudaGetDeviceProperties(&p, device));
    found.push_back({p.name, (p.major * 10) + p.minor, p.multiProcessorCount, p.totalGlobalMem});
  }
  return found;
}

size_t free_bytes(int device) {
  check(cudaSetDevice(device));
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  cudaFuncAttributes attributes{};
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kMatmul.address)) {
    throw std::runtime_error(std::string("this build's kernels do not run on it (") +
                             cudaGetErrorString(error) +
                             "); install Bellpull again on this machine");
  }
  return free;
}

size_t matrix_bytes(TensorType held_as, int rows, int columns) {
  MatrixView view{};
  view.tiles = columns / kTile;
  view.tile_bytes = tile_bytes_of(held_as);
  return ceil_div(rows, kTile) * strip_bytes(view);
}

}  // namespace
}  // namespace bellpull::cuda

const bellpull::cuda::Library bellpull_cuda{bellpull::cuda::gpus, bellpull::cuda::free_bytes,
                                            bellpull::cuda::matrix_bytes,
                                            bellpull::cuda::make_backend};
