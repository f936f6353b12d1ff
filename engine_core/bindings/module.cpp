#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <stdexcept>
#include <utility>

#include "backends/cpu/backend.h"
#include "model/decoder.h"
#include "runtime/expert_policy.h"
#include "runtime/paced.h"
#include "runtime/pipeline.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bellpull {
namespace {

// Raised whenever a change to the arithmetic changes any bit of any result.
constexpr int kKernelVersion = 1;

using FloatArray = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> to_vector(const FloatArray& array) {
  return {array.data(), array.data() + array.size()};
}

// Stage threads share state with Python through handles like this one, never through Python
// objects, so that they never need the GIL.
struct Loading {
  struct State {
    std::atomic<int64_t> weights{0};
    std::atomic<bool> cancelled{false};
  };
  std::shared_ptr<State> state = std::make_shared<State>();
};

struct PaceHandle {
  std::shared_ptr<Pace> pace = std::make_shared<Pace>();
};

StagePlan cpu_stage(const ModelSpec& spec, int first, int end, int pages, int expert_slots,
                    int threads, const std::string& instruction_set, std::vector<int> cpus,
                    const Loading& loading) {
  auto on_loaded = [state = loading.state](const TensorSource& source) {
    if (state->cancelled) throw std::runtime_error("loading was cancelled");
    state->weights += int64_t{source.rows} * source.columns;
  };
  return {[=] {
            return std::make_unique<Decoder>(cpu::make_backend(instruction_set, threads), spec,
                                             first, end, pages, expert_slots, on_loaded);
          },
          std::move(cpus)};
}

void bind_spec(nb::module_& m) {
  nb::enum_<TensorType>(m, "TensorType")
      .value("F32", TensorType::F32)
      .value("F16", TensorType::F16)
      .value("BF16", TensorType::BF16)
      .value("Q8_0", TensorType::Q8_0)
      .value("Q5_0", TensorType::Q5_0)
      .value("Q4_0", TensorType::Q4_0)
      .value("Q4_K", TensorType::Q4_K)
      .value("Q6_K", TensorType::Q6_K);
  nb::class_<TensorSource>(m, "TensorSource")
      .def(nb::init<std::string, int64_t, TensorType, int, int, TensorType, int>(), "path"_a,
           "offset"_a, "type"_a, "rows"_a, "columns"_a, "held_as"_a, "paired_rows"_a);
  nb::class_<AttentionSpec>(m, "AttentionSpec")
      .def(nb::init<int, int, int, float, std::vector<float>>(), "heads"_a, "kv_heads"_a,
           "head_size"_a, "scale"_a, "rope_frequencies"_a);
  nb::class_<LayerSpec>(m, "LayerSpec")
      .def(
          "__init__",
          [](LayerSpec* self, const AttentionSpec& attention, const FloatArray& attention_norm,
             const FloatArray& mlp_norm, const std::array<TensorSource, 4>& t,
             const std::vector<ExpertSpec>& mlps, const std::optional<TensorSource>& router,
             int experts_used) {
            new (self) LayerSpec{attention, to_vector(attention_norm), t[0], t[1],   t[2],
                                 t[3],      to_vector(mlp_norm),       mlps, router, experts_used};
          },
          "attention"_a, "attention_norm"_a, "mlp_norm"_a, "projections"_a, "mlps"_a,
          "router"_a.none(), "experts_used"_a);
  nb::class_<ModelSpec>(m, "ModelSpec")
      .def(
          "__init__",
          [](ModelSpec* self, float epsilon, const TensorSource& embedding,
             const std::vector<LayerSpec>& layers, const FloatArray& final_norm,
             const std::optional<TensorSource>& head, float embedding_scale) {
            new (self)
                ModelSpec{epsilon, embedding, layers, to_vector(final_norm), head, embedding_scale};
          },
          "norm_epsilon"_a, "embedding"_a, "layers"_a, "final_norm"_a, "head"_a.none(),
          "embedding_scale"_a);
}

void bind_window(nb::module_& m) {
  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<uint64_t, int, float, int, float, float, float, float, float,
                    std::vector<std::pair<int, float>>, int>(),
           "seed"_a = 0, "choice"_a = 0, "temperature"_a = 0.0F, "top_k"_a = 0, "top_p"_a = 1.0F,
           "min_p"_a = 0.0F, "repeat_penalty"_a = 1.0F, "frequency_penalty"_a = 0.0F,
           "presence_penalty"_a = 0.0F, "logit_bias"_a = nb::tuple(), "logprobs"_a = -1);
  nb::class_<Fetch>(m, "Fetch")
      .def_ro("experts", &Fetch::experts)
      .def_ro("rung", &Fetch::rung)
      .def_ro("answered", &Fetch::answered)
      .def_ro("finished", &Fetch::finished);
  nb::class_<Stamps>(m, "Stamps")
      .def_ro("rung", &Stamps::rung)
      .def_ro("free", &Stamps::free)
      .def_ro("answered", &Stamps::answered)
      .def_ro("received", &Stamps::received)
      .def_ro("finished", &Stamps::finished)
      .def_ro("cpu", &Stamps::cpu)
      .def_prop_ro("fetches", [](const Stamps& s) { return s.fetches; });
  nb::class_<Window>(m, "Window")
      .def(nb::init<>())
      .def_rw("keep_logits", &Window::keep_logits)
      .def_rw("page_copies", &Window::page_copies)
      .def_ro("error", &Window::error)
      .def_prop_ro("rows", &Window::rows)
      .def_prop_ro("stamps", [](const Window& w) { return w.stamps; })
      .def(
          "add_span",
          [](Window& w, const std::vector<int>& tokens, int position, std::vector<int> pages) {
            w.spans.push_back(
                {w.rows(), static_cast<int>(tokens.size()), position, std::move(pages)});
            w.tokens.insert(w.tokens.end(), tokens.begin(), tokens.end());
          },
          "tokens"_a, "position"_a, "pages"_a)
      .def(
          "add_draw",
          [](Window& w, int row, int position, const Sampling& sampling, int given,
             std::vector<int> recent, std::vector<int> generated) {
            Draw& draw = w.draws.emplace_back();
            draw.row = row;
            draw.position = position;
            draw.sampling = sampling;
            draw.given = given;
            draw.recent = std::move(recent);
            draw.generated = std::move(generated);
          },
          "row"_a, "position"_a, "sampling"_a, "given"_a = -1, "recent"_a = nb::tuple(),
          "generated"_a = nb::tuple())
      .def_prop_ro("demands",
                   [](const Window& w) {
                     return nb::bytes(w.demands.data(), w.demands.size() * sizeof(int16_t));
                   })
      .def("lookups",
           [](const Window& w, size_t span) {
             const Lookups& l = w.spans.at(span).lookups;
             return nb::make_tuple(l.hits, l.misses, l.loaded_bytes);
           })
      .def("token", [](const Window& w, size_t draw) { return w.draws.at(draw).token; })
      .def("logprob", [](const Window& w, size_t draw) { return w.draws.at(draw).logprob; })
      .def("top", [](const Window& w, size_t draw) { return w.draws.at(draw).top; })
      .def("logits", [](const Window& w, size_t draw) {
        const std::vector<float>& logits = w.draws.at(draw).logits;
        return nb::bytes(logits.data(), logits.size() * sizeof(float));
      });
}

void bind_pipeline(nb::module_& m) {
  nb::class_<Loading>(m, "Loading")
      .def(nb::init<>())
      .def_prop_ro("weights", [](const Loading& self) { return self.state->weights.load(); })
      .def("cancel", [](Loading& self) { self.state->cancelled = true; });
  nb::class_<PaceHandle>(m, "Pace")
      .def(nb::init<>())
      .def(
          "set",
          [](PaceHandle& self, int64_t window_ns, int64_t row_ns, int64_t handoff_ns) {
            self.pace->window_ns = window_ns;
            self.pace->row_ns = row_ns;
            self.pace->handoff_ns = handoff_ns;
          },
          "window_ns"_a, "row_ns"_a = 0, "handoff_ns"_a = 0);
  nb::class_<StagePlan>(m, "StagePlan")
      .def_static("cpu", cpu_stage, "spec"_a, "first"_a, "end"_a, "pages"_a, "expert_slots"_a,
                  "threads"_a, "instruction_set"_a, "cpus"_a, "loading"_a)
      .def_static(
          "paced",
          [](const PaceHandle& handle, int vocabulary) {
            return StagePlan{[pace = handle.pace, vocabulary] {
                               return std::make_unique<PacedStage>(pace, vocabulary);
                             },
                             {}};
          },
          "pace"_a, "vocabulary"_a);
  nb::class_<Pipeline>(m, "Pipeline")
      .def(nb::init<std::vector<StagePlan>>(), "stages"_a)
      .def_prop_ro("fd", &Pipeline::fd)
      .def("wait_ready", &Pipeline::wait_ready, "timeout_s"_a, Unlocked())
      // The window's contents move into the pipeline, and come back as a new object.
      .def(
          "submit",
          [](Pipeline& self, Window& window) {
            self.submit(std::make_shared<Window>(std::exchange(window, {})));
          },
          "window"_a)
      .def("collect", &Pipeline::collect)
      .def("close", &Pipeline::close, Unlocked());
}

}  // namespace
}  // namespace bellpull

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // a server ends with its objects alive
  m.attr("PAGE_TOKENS") = bellpull::kPageTokens;
  m.attr("KERNEL_VERSION") = bellpull::kKernelVersion;
  m.def("instruction_sets", bellpull::cpu::instruction_sets);
  m.def(
      "replay",
      [](const nb::ndarray<const int16_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>& demands,
         int slots, int experts_used, int skipped) {
        return bellpull::replay({demands.data(), demands.size()},
                                static_cast<int>(demands.shape(1)),
                                static_cast<int>(demands.shape(2)), slots, experts_used, skipped);
      },
      "demands"_a, "slots"_a, "experts_used"_a, "skipped"_a, bellpull::Unlocked());
  bellpull::bind_spec(m);
  bellpull::bind_window(m);
  bellpull::bind_pipeline(m);
}
