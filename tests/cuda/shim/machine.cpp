// The simulated machine, as the environment describes it, and its errors.
//
//   SHIM_GPUS=MIB:CAPABILITY,...   SHIM_SEED=N   SHIM_PEER_ACCESS=0|lossy   SHIM_FAULT_AT_REPLAY=N
//   SHIM_MULTIPROCESSORS=N
#include <cstdlib>
#include <sstream>

#include "shim.h"

namespace shim {
namespace {

thread_local int current = -1;
thread_local std::string last_refusal;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

void configure(Machine& m) {
  std::istringstream list(setting("SHIM_GPUS", "2048:90,2048:90"));
  size_t index = 0;
  for (std::string gpu; std::getline(list, gpu, ','); ++index) {
    // Devices stay, because an earlier test may have left objects on them.
    if (index == m.devices.size()) m.devices.emplace_back();
    m.devices[index].total_bytes = std::stoul(gpu) << 20U;
    m.devices[index].capability = std::stoi(gpu.substr(gpu.find(':') + 1));
    m.devices[index].used_bytes = 0;
    m.devices[index].fault.clear();
  }
  for (; index < m.devices.size(); ++index) m.devices[index].total_bytes = 0;
  m.random.seed(std::stoul(setting("SHIM_SEED", "0")));
  m.has_peer_access = setting("SHIM_PEER_ACCESS", "1") != "0";
  m.loses_peer_copies = setting("SHIM_PEER_ACCESS", "1") == "lossy";
  m.fault_at_replay = std::stol(setting("SHIM_FAULT_AT_REPLAY", "-1"));
  m.multiprocessors = std::stoi(setting("SHIM_MULTIPROCESSORS", "4"));
  m.counts = {};
  ++m.configurations;
}

int device_count() {
  int count = 0;
  for (const Device& device : machine().devices) count += device.total_bytes > 0 ? 1 : 0;
  return count;
}

Device& device_at(int index) {
  require(0 <= index && index < device_count(), "invalid device ordinal");
  return machine().devices[index];
}

}  // namespace

// Never destroyed: stages may still run while the process ends.
Machine& machine() {
  static Machine* const made = [] {
    auto* m = new Machine;
    configure(*m);
    return m;
  }();
  return *made;
}

cudaError_t report(const Refusal& refusal) {
  last_refusal = refusal.why;
  return refusal.code;
}

void require_sound(int device) {
  const std::string& fault = machine().devices[device].fault;
  if (!fault.empty()) throw Refusal{fault, cudaErrorLaunchFailure};
}

int current_device() {
  require(current >= 0, "this thread has not called cudaSetDevice");
  require_sound(current);
  return current;
}

}  // namespace shim

using namespace shim;

// For tests, through ctypes.
extern "C" [[gnu::visibility("default")]] void shim_configure() {
  call([] { configure(machine()); });
}
extern "C" [[gnu::visibility("default")]] void shim_counts(Counts* counts) {
  call([&] { *counts = machine().counts; });
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_refusal.c_str(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] {
    *count = device_count();
    if (*count == 0) throw Refusal{"no CUDA-capable device is detected", cudaErrorNoDevice};
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call([&] {
    const Device& d = device_at(device);
    *properties = {"Host shim",
                   d.total_bytes,
                   d.capability / 10,
                   d.capability % 10,
                   machine().multiprocessors,
                   d.most_shared_bytes()};
  });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    device_at(device);
    current = device;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return call([&] {
    const bool differ = &device_at(device) != &device_at(peer);
    *can = differ && machine().has_peer_access ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return call([&] {
    require(flags == 0 && peer != current_device() && machine().has_peer_access,
            "peer access is not supported between these two devices");
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  return call([&] {
    require(device_at(current_device()).capability >= 75,
            "no kernel image is available for execution on the device");
    attributes->maxThreadsPerBlock = 1024;
    attributes->ptxVersion = device_at(current_device()).capability;
  });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  return call([&] {
    Device& device = device_at(current_device());
    require(static_cast<size_t>(value) <= device.most_shared_bytes(), "too much shared memory");
    device.allowed_shared_bytes[kernel] = value;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    const Device& device = device_at(current_device());
    *total = device.total_bytes;
    *free = device.total_bytes - std::min(device.used_bytes, device.total_bytes);
  });
}
