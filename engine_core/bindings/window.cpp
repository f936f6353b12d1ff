#include "model/window.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "bindings/bindings.h"

namespace bellpull {
namespace {

// Python's end of a mask. A stage holds only the future, so it never needs the GIL.
class MaskPromise {
 public:
  MaskPromise() = default;
  MaskPromise(const MaskPromise&) = delete;
  MaskPromise& operator=(const MaskPromise&) = delete;
  ~MaskPromise() { set({}); }

  void set(Mask mask) {
    if (!std::exchange(is_set_, true)) promise_.set_value(std::move(mask));
  }
  [[nodiscard]] const std::shared_future<Mask>& future() const { return future_; }

 private:
  std::promise<Mask> promise_;
  std::shared_future<Mask> future_ = promise_.get_future().share();
  bool is_set_ = false;
};

using Breakers = std::pair<std::vector<int>, std::vector<std::vector<int>>>;  // heads and tails

void set_dry(Sampling& sampling, float multiplier, float base, int allowed_length,
             std::vector<Breakers> groups) {
  Dry dry{multiplier, base, allowed_length, {}, {}};
  for (auto& [heads, tails] : groups) {
    for (const int head : heads) dry.heads.emplace_back(head, static_cast<int>(dry.tails.size()));
    dry.tails.push_back(std::move(tails));
  }
  std::ranges::sort(dry.heads);
  sampling.dry = std::make_shared<Dry>(std::move(dry));
}

void bind_sampling(nb::module_& m) {
  nb::enum_<SamplerName>(m, "SamplerName")
      .value("penalties", SamplerName::kPenalties)
      .value("dry", SamplerName::kDry)
      .value("temperature", SamplerName::kTemperature)
      .value("top_n_sigma", SamplerName::kTopNSigma)
      .value("top_k", SamplerName::kTopK)
      .value("typical_p", SamplerName::kTypical)
      .value("top_p", SamplerName::kTopP)
      .value("min_p", SamplerName::kMinP)
      .value("xtc", SamplerName::kXtc);
  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<uint64_t, int, float, int, float, float, float, float, float, float, float,
                    float, float, std::vector<std::pair<int, float>>, int>(),
           "seed"_a = 0, "choice"_a = 0, "temperature"_a = 0.0F, "top_k"_a = 0, "top_p"_a = 1.0F,
           "min_p"_a = 0.0F, "typical_p"_a = 1.0F, "top_n_sigma"_a = 0.0F,
           "xtc_probability"_a = 0.0F, "xtc_threshold"_a = 0.0F, "repeat_penalty"_a = 1.0F,
           "frequency_penalty"_a = 0.0F, "presence_penalty"_a = 0.0F, "logit_bias"_a = nb::tuple(),
           "logprobs"_a = -1)
      // A copy shares the breakers, which may be large.
      .def("for_choice",
           [](Sampling copy, int choice) {
             copy.choice = choice;
             return copy;
           })
      .def_rw("order", &Sampling::order)
      .def("set_dry", set_dry, "multiplier"_a, "base"_a, "allowed_length"_a, "breakers"_a);
  nb::class_<MaskPromise>(m, "Mask")
      .def(nb::init<>())
      .def(
          "set",
          [](MaskPromise& self, const nb::bytes& bits) {
            Mask words(bits.size() / sizeof(uint32_t));
            if (!words.empty()) std::memcpy(words.data(), bits.data(), words.size() * 4);
            self.set(std::move(words));
          },
          "bits"_a);
}

}  // namespace

void bind_window(nb::module_& m) {
  bind_sampling(m);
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
      .def_rw("sliding_copies", &Window::sliding_copies)
      .def_rw("state_copies", &Window::state_copies)
      .def_ro("error", &Window::error)
      .def_prop_ro("rows", &Window::rows)
      .def_prop_ro("stamps", [](const Window& w) { return w.stamps; })
      .def(
          "add_span",
          [](Window& w, const std::vector<int>& tokens, int position, std::vector<int> pages,
             std::vector<int> sliding_pages, int state) {
            w.spans.push_back({w.rows(), static_cast<int>(tokens.size()), position,
                               std::move(pages), std::move(sliding_pages), state});
            w.tokens.insert(w.tokens.end(), tokens.begin(), tokens.end());
          },
          "tokens"_a, "position"_a, "pages"_a, "sliding_pages"_a = nb::tuple(), "state"_a = -1)
      .def(
          "add_encoded",
          [](Window& w, int first_row, const FloatArray& rows) {
            w.encoded.push_back({first_row, to_vector(rows)});
          },
          "first_row"_a, "rows"_a)
      .def(
          "add_draw",
          [](Window& w, int row, int position, const Sampling& sampling, int given,
             std::vector<int> recent, std::vector<int> generated, std::vector<int> context,
             const MaskPromise* mask) {
            Draw& draw = w.draws.emplace_back();
            draw.row = row;
            draw.position = position;
            draw.sampling = sampling;
            draw.given = given;
            draw.recent = std::move(recent);
            draw.generated = std::move(generated);
            draw.context = std::move(context);
            if (mask != nullptr) draw.mask = mask->future();
          },
          "row"_a, "position"_a, "sampling"_a, "given"_a = -1, "recent"_a = nb::tuple(),
          "generated"_a = nb::tuple(), "context"_a = nb::tuple(), "mask"_a.none() = nb::none())
      .def_prop_ro("mask_wait_ns",
                   [](const Window& w) {
                     int64_t total = 0;
                     for (const Draw& draw : w.draws) total += draw.waited_ns;
                     return total;
                   })
      .def_prop_ro("demands",
                   [](const Window& w) {
                     return nb::bytes(w.demands.data(), w.demands.size() * sizeof(int16_t));
                   })
      .def("lookups",
           [](const Window& w, size_t span) {
             const Lookups& l = w.spans.at(span).lookups;
             return std::tuple(l.hits, l.misses, l.loaded_bytes);
           })
      // -1 if the draw is void.
      .def("token", [](const Window& w,
                       size_t draw) { return w.draws.at(draw).is_void ? -1 : w.draws[draw].token; })
      .def("logprob", [](const Window& w, size_t draw) { return w.draws.at(draw).logprob; })
      .def("top", [](const Window& w, size_t draw) { return w.draws.at(draw).top; })
      .def("logits", [](const Window& w, size_t draw) {
        const std::vector<float>& logits = w.draws.at(draw).logits;
        return nb::bytes(logits.data(), logits.size() * sizeof(float));
      });
}

}  // namespace bellpull
