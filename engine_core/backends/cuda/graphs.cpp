#include "backends/cuda/graphs.h"

#include <algorithm>
#include <cstring>

namespace bellpull::cuda {
namespace {

constexpr size_t kMaxGraphs = 64;

static_assert(sizeof(Launch) == 32, "padding would make equal lists differ");

// CUDA copies the arguments before it returns, and does not write to them.
template <class Use>
void for_each(const Launches& launches, const Use& use) {
  for (size_t at = 0; at < launches.size();) {
    Launch launch{};
    std::memcpy(&launch, &launches[at], sizeof launch);
    void* arguments = const_cast<char*>(&launches[at + sizeof launch]);
    use(launch, &arguments);
    at += sizeof launch + launch.argument_bytes;
  }
}

// Node by node and not by capturing the stream, which would restrict what other threads may call.
cudaGraphExec_t make_graph(const Launches& launches) {
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0));
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
  cudaGraphNode_t last = nullptr;
  for_each(launches, [&](const Launch& launch, void** arguments) {
    const cudaKernelNodeParams params{
        const_cast<void*>(launch.kernel), launch.grid, dim3(launch.threads), 0, arguments, nullptr};
    cudaGraphNode_t node = nullptr;
    const size_t before = last == nullptr ? 0 : 1;
    check(cudaGraphAddKernelNode(&node, graph, before == 0 ? nullptr : &last, before, &params));
    last = node;
  });
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0));
  return executable;
}

}  // namespace

void note(Launches& launches, const Launch& launch, const void* arguments) {
  launches.append(reinterpret_cast<const char*>(&launch), sizeof launch);
  launches.append(static_cast<const char*>(arguments), launch.argument_bytes);
}

void run(const Launches& launches, cudaStream_t stream) {
  for_each(launches, [&](const Launch& launch, void** arguments) {
    check(cudaLaunchKernel(launch.kernel, launch.grid, dim3(launch.threads), arguments, 0, stream));
  });
}

void Graphs::run(const Launches& launches, cudaStream_t stream) {
  const auto [found, is_new] = known_.try_emplace(launches);
  Known& known = found->second;
  known.last_run = ++runs_;
  if (!is_new) {
    if (!known.graph) known.graph.reset(make_graph(launches));
    check(cudaGraphLaunch(known.graph.get(), stream));
    return;
  }
  cuda::run(launches, stream);
  auto last_run = [](const auto& entry) { return entry.second.last_run; };
  if (known_.size() > kMaxGraphs) known_.erase(std::ranges::min_element(known_, {}, last_run));
}

}  // namespace bellpull::cuda
