#include "runtime/pipeline.h"

#include <atomic>
#include <stdexcept>
#include <utility>

#include "bindings/window.h"
#include "model/model_stage.h"
#include "runtime/expert_policy.h"

namespace bellpull {
namespace {

// Stage threads share state with Python through handles like this one, never through Python
// objects, so that they never need the GIL.
struct Loading {
  struct State {
    std::atomic<int64_t> weights{0};
    std::atomic<bool> cancelled{false};
  };
  std::shared_ptr<State> state = std::make_shared<State>();
};

struct PythonPipeline : Pipeline {
  using Pipeline::Pipeline;

  WindowConverter converter;
};

StageSpec model_stage(const BackendMaker& backend, const ModelSpec& spec, int first, int end,
                      const Pools& pools, int expert_slots, std::vector<int> cpus,
                      const Loading& loading) {
  auto on_loaded = [state = loading.state](const TensorSource& source) {
    if (state->cancelled) throw std::runtime_error("loading was cancelled");
    state->weights += int64_t{source.rows} * source.columns;
  };
  return {[=] {
            return std::make_unique<ModelStage>(backend.make(), spec, first, end, pools,
                                                expert_slots, on_loaded);
          },
          std::move(cpus)};
}

}  // namespace

void bind_pipeline(nb::module_& m) {
  nb::class_<Loading>(m, "Loading")
      .def(nb::init<>())
      .def_prop_ro("weights", [](const Loading& self) { return self.state->weights.load(); })
      .def("cancel", [](Loading& self) { self.state->cancelled = true; });
  nb::class_<StageSpec>(m, "StageSpec")
      .def_static("model", model_stage, "backend"_a, "spec"_a, "first"_a, "end"_a, "pools"_a,
                  "expert_slots"_a, "cpus"_a, "loading"_a);
  nb::class_<PythonPipeline>(m, "Pipeline")
      .def(nb::init<std::vector<StageSpec>, bool>(), "stages"_a, "hands_off"_a = false)
      .def_prop_ro("fd", &Pipeline::fd)
      .def("wait_ready", &Pipeline::wait_ready, "timeout_s"_a, Unlocked())
      .def(
          "submit",
          [](PythonPipeline& self, nb::handle window) {
            self.submit(self.converter.read_window(window));
          },
          "window"_a, nb::sig("def submit(self, window: bellpull_schemas.window.Window) -> None"))
      .def(
          "send_masks",
          [](PythonPipeline& self, nb::handle masks) {
            self.send_masks(WindowConverter::read_masks(masks));
          },
          "masks"_a, nb::sig("def send_masks(self, masks: bellpull_schemas.window.Masks) -> None"))
      .def(
          "collect",
          [](PythonPipeline& self) {
            nb::list results;
            for (const WindowPtr& window : self.collect())
              results.append(self.converter.write_result(*window));
            return results;
          },
          nb::sig("def collect(self) -> list[bellpull_schemas.window.WindowResult]"))
      .def("take_progress", &Pipeline::take_progress)
      .def("close", &Pipeline::close, Unlocked());
  m.def(
      "replay",
      [](const nb::ndarray<const int16_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>& demands,
         int slots, int experts_used, int skipped) {
        const Replay found =
            replay({demands.data(), demands.size()}, static_cast<int>(demands.shape(1)),
                   static_cast<int>(demands.shape(2)), experts_used, slots, skipped);
        return std::pair(found.hit_rate, found.admissions);
      },
      "demands"_a, "slots"_a, "experts_used"_a, "skipped"_a, Unlocked());
}

}  // namespace bellpull
