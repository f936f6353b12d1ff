// Streams, events and graphs. Work runs either at once or, more often, as late as CUDA allows: when
// something waits for it. A missing wait therefore reads old data, and so does a copy whose source
// is reused too early.
#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <set>

#include "runtime/clock.h"
#include "shim.h"

using namespace shim;

struct CUstream_st {
  int device;
  std::deque<std::function<void()>> pending;
};

// One recording of an event.
struct Mark {
  cudaStream_t stream;
  int64_t reached_ns = 0;
};

struct CUevent_st {
  int device;
  std::shared_ptr<Mark> mark;
};

struct CUgraphNode_st {
  Launch launch;
  size_t depth = 0;  // the longest chain of nodes before it
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  int device;
  std::shared_ptr<std::vector<Launch>> launches;
};

namespace {

std::set<const void*>& kernels() {
  static auto& all = *new std::set<const void*>;
  return all;
}

void step(cudaStream_t stream) {
  const std::function<void()> work = std::move(stream->pending.front());
  stream->pending.pop_front();
  try {
    work();
  } catch (const Refusal& refusal) {
    std::string& fault = machine().devices[stream->device].fault;
    if (fault.empty()) fault = refusal.why;
  }
}

void drain(cudaStream_t stream) {
  while (!stream->pending.empty()) step(stream);
}

void reach(const Mark& mark) {
  while (mark.reached_ns == 0) step(mark.stream);
}

int device_of(cudaStream_t stream) {
  require(stream != nullptr, "the default stream would hold up the other stages");
  require(stream->device == current_device(), "the stream belongs to another device");
  return stream->device;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  device_of(stream);
  stream->pending.push_back(std::move(work));
  if (machine().random() % 16 == 0) drain(stream);
}

void copy(void* to, int to_device, const void* from, int from_device, size_t bytes,
          cudaStream_t stream) {
  auto check = [=] {
    require(holds(to_device, to, bytes) && holds(from_device, from, bytes),
            "a copy is outside device or pinned memory");
  };
  check();
  ++machine().counts.copies;
  enqueue(stream, [=] {
    check();
    std::memcpy(to, from, bytes);
  });
}

Launch make_launch(const void* address, dim3 grid, dim3 block, void** arguments, size_t shared) {
  require(kernels().contains(address), "invalid device function");
  require(block.x % 32 == 0 && 0 < block.x && block.x <= 1024 && block.y * block.z == 1,
          "a block is not 1 to 32 whole warps");
  require(0 < grid.x && grid.x < 1U << 31U && 0 < grid.y && grid.y < 65536 && 0 < grid.z &&
              grid.z < 65536,
          "invalid configuration argument");
  const auto* kernel = static_cast<const Kernel*>(address);
  const size_t allowed = machine().devices[current_device()].allowed_shared_bytes[address];
  require(shared <= allowed && kernel->argument_bytes <= 4096, "too many resources for a launch");
  const auto* bytes = static_cast<const std::byte*>(arguments[0]);
  return {kernel, grid, block.x, {bytes, bytes + kernel->argument_bytes}, shared};
}

void run_if_sound(const Launch& launch, int device) {
  require_sound(device);
  require(!launch.overlaps || machine().devices[device].capability >= 90, "overlap needs Hopper");
  ++machine().counts.kernels;
  run(launch, device);
}

}  // namespace

const void* shim::add_kernel(const Kernel& kernel) {
  return *kernels().insert(new Kernel(kernel)).first;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] {
    require(flags == cudaStreamNonBlocking, "a blocking stream");
    *stream = new CUstream_st{current_device(), {}};
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] {
    drain(stream);
    delete stream;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] {
    ++machine().counts.waits;
    drain(stream);
    require_sound(stream->device);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call([&] {
    require(flags == 0 && event->mark != nullptr, "waiting for an event that was never recorded");
    enqueue(stream, [mark = event->mark] { reach(*mark); });
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return call([&] { *event = new CUevent_st{current_device(), nullptr}; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    require(event->device == device_of(stream), "the event belongs to another device");
    event->mark = std::make_shared<Mark>(stream);
    enqueue(stream, [mark = event->mark] { mark->reached_ns = bellpull::now_ns(); });
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    require(event->mark != nullptr, "waiting for an event that was never recorded");
    ++machine().counts.waits;
    reach(*event->mark);
    require_sound(event->device);
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    require(start->device == end->device, "the events are on different devices");
    require(start->mark && end->mark && start->mark->reached_ns > 0 && end->mark->reached_ns > 0,
            "device not ready");
    *ms = static_cast<float>(end->mark->reached_ns - start->mark->reached_ns) / 1e6F;
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return call([&] {
    enqueue(stream, [=] {
      require(holds(stream->device, to, bytes), "a memset is outside device memory");
      std::memset(to, value, bytes);
    });
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&] {
    const int device = device_of(stream);
    copy(to, kind == cudaMemcpyDeviceToHost ? kPinned : device, from,
         kind == cudaMemcpyHostToDevice ? kPinned : device, bytes, stream);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream) {
  return call([&] {
    ++machine().counts.peer_copies;
    if (!machine().loses_peer_copies) copy(to, to_device, from, from_device, bytes, stream);
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return call([&] {
    ++machine().counts.launches;
    Launch launch =
        make_launch(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes);
    launch.overlaps =
        config->numAttrs > 0 && config->attrs->val.programmaticStreamSerializationAllowed != 0;
    enqueue(config->stream, [=, stream = config->stream] { run_if_sound(launch, stream->device); });
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) {
  return call([&] { *graph = new CUgraph_st; });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] { delete graph; });
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph,
                                   const cudaGraphNode_t* after, size_t count,
                                   const cudaKernelNodeParams* launch) {
  return call([&] {
    require(launch->extra == nullptr, "both kernelParams and extra are given");
    require(after == nullptr && count == 0, "the shim takes edges by cudaGraphAddDependencies");
    *node = &graph->nodes.emplace_back(make_launch(launch->func, launch->gridDim, launch->blockDim,
                                                   launch->kernelParams, launch->sharedMemBytes));
  });
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                     const cudaGraphNode_t* to, const cudaGraphEdgeData* edges,
                                     size_t count) {
  return call([&] {
    for (size_t i = 0; i < count; ++i) {
      to[i]->depth = std::max(to[i]->depth, from[i]->depth + 1);
      to[i]->launch.overlaps = edges[i].type == cudaGraphDependencyTypeProgrammatic;
    }
  });
}

// Nodes are ordered by their edges alone: among equals, the one that was added last runs first.
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call([&] {
    ++machine().counts.graphs;
    std::vector<CUgraphNode_st> nodes(graph->nodes.rbegin(), graph->nodes.rend());
    std::ranges::stable_sort(nodes, {}, &CUgraphNode_st::depth);
    auto launches = std::make_shared<std::vector<Launch>>();
    for (const CUgraphNode_st& node : nodes) launches->push_back(node.launch);
    *executable = new CUgraphExec_st{current_device(), launches};
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call([&] { delete executable; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] {
    require(executable->device == device_of(stream), "the graph belongs to another device");
    const bool faults = ++machine().counts.replays == machine().fault_at_replay;
    enqueue(stream, [=, launches = executable->launches] {
      require(!faults, "uncorrectable ECC error encountered");
      for (const Launch& launch : *launches) run_if_sound(launch, stream->device);
    });
  });
}
