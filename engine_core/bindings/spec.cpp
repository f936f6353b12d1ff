#include "model/spec.h"

#include <nanobind/stl/variant.h>

#include <optional>

#include "bindings/bindings.h"

namespace bellpull {

void bind_spec(nb::module_& m) {
  using Floats = std::vector<float>;
  m.attr("NO_REGISTER") = kNoRegister;
  nb::enum_<CacheType>(m, "CacheType").value("F16", CacheType::F16).value("Q8_0", CacheType::Q8_0);
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::Silu)
      .value("GELU", Activation::Gelu)
      .value("SIGMOID", Activation::Sigmoid)
      .value("CLAMPED_SILU", Activation::ClampedSilu)
      .value("SOFT_CAP", Activation::SoftCap)
      .value("GELU_ERF", Activation::GeluErf);
  nb::enum_<EmbedBy>(m, "EmbedBy")
      .value("TOKEN", EmbedBy::Token)
      .value("POSITION", EmbedBy::Position)
      .value("SEGMENT", EmbedBy::Segment);
  nb::enum_<Pooling>(m, "Pooling")
      .value("CLS", Pooling::First)
      .value("LAST", Pooling::Last)
      .value("MEAN", Pooling::Mean);
  m.attr("MAX_RANK") = kMaxRank;
  nb::class_<LowRank>(m, "LowRank")
      .def(
          "__init__",
          [](LowRank* self, int adapter, int rank, const FloatArray& a, const FloatArray& b,
             bool is_int8) {
            new (self) LowRank(
                pack_low_rank(adapter, rank, {a.data(), a.size()}, {b.data(), b.size()}, is_int8));
          },
          "adapter"_a, "rank"_a, "a"_a, "b"_a, "is_int8"_a, Unlocked());
  nb::class_<Gating>(m, "Gating")
      .def(nb::init<Activation, float, float>(), "activation"_a, "limit"_a = 0.0F,
           "slope"_a = 1.0F);
  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, const TensorSource& source, const std::optional<FloatArray>& bias,
             const std::vector<LowRank>& adapters) {
            new (self) Linear{source};
            if (bias)
              self->bias = std::make_shared<Floats>(bias->data(), bias->data() + bias->size());
            // Copies, because a stage's thread frees them, and must never need the GIL.
            for (const LowRank& low_rank : adapters)
              self->adapters.push_back(std::make_shared<LowRank>(low_rank));
          },
          "source"_a, "bias"_a.none(), "adapters"_a = std::vector<LowRank>());
  nb::class_<Pools>(m, "Pools")
      .def(nb::init<int, int, int, CacheType>(), "pages"_a, "sliding_pages"_a, "states"_a,
           "type"_a);
  nb::class_<KvShape>(m, "KvShape")
      .def(nb::init<int, int, int>(), "kv_heads"_a, "head_size"_a, "sliding_window"_a);
  nb::class_<AttentionSpec>(m, "AttentionSpec")
      .def(nb::init<int, float, Floats, float, Floats, bool>(), "heads"_a, "scale"_a,
           "rope_frequencies"_a, "rope_scale"_a, "sinks"_a, "causal"_a);
  nb::class_<GatedDeltaNetSpec>(m, "GatedDeltaNetSpec")
      .def(nb::init<int, int, int, int, int, bool, Floats, Floats, Floats>(), "key_heads"_a,
           "value_heads"_a, "key_size"_a, "value_size"_a, "taps"_a, "cycles_keys"_a,
           "convolution"_a, "decay"_a, "decay_bias"_a);
  nb::class_<SigmoidRouting>(m, "SigmoidRouting")
      .def(nb::init<Floats, int, int>(), "bias"_a, "groups"_a, "groups_used"_a);
  nb::class_<MoESpec>(m, "MoESpec")
      .def(nb::init<std::vector<ExpertSpec>, int, bool, Floats, Gating,
                    std::optional<SigmoidRouting>>(),
           "experts"_a, "used"_a, "renormalise"_a, "scales"_a, "gating"_a,
           "sigmoid"_a = nb::none());

  // A step's arguments are its fields, in order.
  using namespace step;
  nb::class_<Embed>(m, "Embed").def(nb::init<TensorSource, float, int, EmbedBy>());
  nb::class_<InputEmbeddings>(m, "InputEmbeddings").def(nb::init<int>());
  nb::class_<Norm>(m, "Norm").def(nb::init<int, Floats, Floats, float, int, bool>());
  nb::class_<Matmul>(m, "Matmul").def(nb::init<int, std::vector<Linear>, std::vector<int>, bool>());
  nb::class_<GatedMatmul>(m, "GatedMatmul").def(nb::init<int, Linear, Linear, Gating, int>());
  nb::class_<Activate>(m, "Activate").def(nb::init<int, int, Gating, int>());
  nb::class_<Slice>(m, "Slice").def(nb::init<int, int, int, int, int>());
  nb::class_<ScaleAdd>(m, "ScaleAdd").def(nb::init<int, float, float, int>());
  nb::class_<Reshape>(m, "Reshape").def(nb::init<int, int>());
  nb::class_<step::Pool>(m, "Pool").def(nb::init<int, Pooling, int>());
  nb::class_<Attend>(m, "Attend").def(nb::init<AttentionSpec, int, int, int, int, int>());
  nb::class_<GatedDeltaNet>(m, "GatedDeltaNet")
      .def(nb::init<GatedDeltaNetSpec, int, int, int, int>());
  nb::class_<MoE>(m, "MoE").def(nb::init<MoESpec, int, int, int, bool>());

  nb::class_<ModelSpec>(m, "ModelSpec")
      .def(nb::init<std::vector<int>, int, std::vector<KvShape>, Steps, std::vector<Steps>, Steps,
                    int, bool, bool>(),
           "widths"_a, "carried"_a, "caches"_a, "entry"_a, "layers"_a, "exit"_a, "output"_a,
           "returns_rows"_a, "is_encoder"_a = false);
}

}  // namespace bellpull
