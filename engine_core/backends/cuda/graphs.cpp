#include "backends/cuda/graphs.h"

#include <algorithm>
#include <cstring>

namespace bellpull::cuda {
namespace {

constexpr size_t kMaxGraphs = 128;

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

void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to,
              [[maybe_unused]] bool overlaps) {
#if CUDART_VERSION >= 13000
  cudaGraphEdgeData edge{};
  if (overlaps) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
  check(cudaGraphAddDependencies(graph, &from, &to, &edge, 1));
#else
  check(cudaGraphAddDependencies(graph, &from, &to, 1));
#endif
}

// Node by node and not by capturing the stream, which would restrict what other threads may call.
cudaGraphExec_t make_graph(const Launches& launches) {
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0));
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
  cudaGraphNode_t last = nullptr;
  for_each(launches, [&](const Launch& launch, void** arguments) {
    const cudaKernelNodeParams params{
        const_cast<void*>(launch.kernel),           launch.grid, dim3(launch.threads),
        static_cast<unsigned>(launch.shared_bytes), arguments,   nullptr};
    cudaGraphNode_t node = nullptr;
    check(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &params));
    if (last != nullptr) add_edge(graph, last, node, launch.overlaps != 0);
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
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        launch.grid, dim3(launch.threads), static_cast<size_t>(launch.shared_bytes), stream,
        &overlap,    launch.overlaps};
    check(cudaLaunchKernelExC(&config, launch.kernel, arguments));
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
