#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "backends/cpu/backend.h"
#include "backends/cpu/cached_router.h"
#include "backends/cuda/library.h"
#include "bindings/bindings.h"
#include "runtime/thread_pool.h"

namespace bellpull {
namespace {

// The library is never closed, since a window may outlive its stage and hold a hand-off from it.
cuda::Library open_cuda(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* entry = library == nullptr ? nullptr : dlsym(library, "bellpull_cuda");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
  if (entry == nullptr) throw std::runtime_error(dlerror());
  return *static_cast<const cuda::Library*>(entry);
}

// Python's handle on a ThreadShare.
struct Share {
  std::shared_ptr<std::atomic<float>> value = std::make_shared<std::atomic<float>>(1.0F);
};

}  // namespace

void bind_devices(nb::module_& m) {
  nb::class_<Share>(m, "ThreadShare")
      .def(nb::init<>())
      .def("set", [](Share& self, float share) { *self.value = share; }, "share"_a);
  nb::class_<BackendMaker>(m, "Backend")
      .def_static(
          "cpu",
          [](const std::string& instruction_set, int threads, const Share& share) {
            return BackendMaker{
                [=] { return cpu::make_backend(instruction_set, threads, share.value); }};
          },
          "instruction_set"_a, "threads"_a, "share"_a);
  m.def("instruction_sets", cpu::instruction_sets);
  nb::class_<cuda::Gpu>(m, "Gpu")
      .def_ro("name", &cuda::Gpu::name)
      .def_ro("capability", &cuda::Gpu::capability)
      .def_ro("multiprocessors", &cuda::Gpu::multiprocessors)
      .def_ro("total_bytes", &cuda::Gpu::total_bytes);
  using cuda::Library;
  nb::class_<Library>(m, "Cuda")
      .def_static("open", open_cuda, "path"_a)
      .def(
          "gpus", [](const Library& self) { return self.gpus(); }, Unlocked())
      .def(
          "free_bytes", [](const Library& self, int device) { return self.free_bytes(device); },
          "device"_a, Unlocked())
      .def(
          "matrix_bytes",
          [](const Library& self, TensorType held_as, int rows, int columns) {
            return self.matrix_bytes(held_as, rows, columns);
          },
          "held_as"_a, "rows"_a, "columns"_a)
      .def(
          "backend",
          [](const Library& self, int device, int threads, const std::string& instruction_set) {
            const cpu::Kernels* kernels = &cpu::kernels_for(instruction_set);
            auto make_host_router = [=](cpu::StripDevice& strips, std::span<const MoESpec> layers,
                                        const ExpertFiles& files, int slots) {
              return cpu::make_router_beside(strips, *kernels, threads, layers, files, slots);
            };
            return BackendMaker{
                [=] { return self.make_backend(device, threads, {make_host_router}); }};
          },
          "device"_a, "threads"_a, "instruction_set"_a);
}

}  // namespace bellpull
