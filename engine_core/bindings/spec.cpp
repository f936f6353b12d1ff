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
  m.attr("MAX_STATE_DRAFTS") = kMaxStateDrafts;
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
      .def(nb::init<int, int, int, int, int, int>(), "kv_heads"_a, "head_size"_a,
           "sliding_window"_a, "latent"_a = 0, "index_size"_a = 0, "index_group"_a = 0);
  nb::class_<Indexer>(m, "Indexer")
      .def(nb::init<int, int, Floats, float>(), "heads"_a, "groups"_a, "key_norm"_a, "epsilon"_a);
  nb::class_<AttentionSpec>(m, "AttentionSpec")
      .def(nb::init<int, float, Floats, float, Floats, bool, std::vector<int>, bool, float, int,
                    Floats, int, std::optional<Indexer>>(),
           "heads"_a, "scale"_a, "rope_frequencies"_a, "rope_scale"_a, "sinks"_a, "causal"_a,
           "rope_axes"_a = std::vector<int>(), "sees_whole_grids"_a = false,
           "query_growth"_a = 0.0F, "growth_period"_a = 1, "short_frequencies"_a = Floats(),
           "short_context"_a = 0, "indexer"_a = nb::none());
  nb::class_<CausalConvSpec>(m, "CausalConvSpec")
      .def(nb::init<int, int, int, Floats>(), "channels"_a, "taps"_a, "dilation"_a, "weights"_a)
      .def_prop_ro("state_floats", &CausalConvSpec::state_floats);
  nb::class_<NGramSpec>(m, "NGramSpec")
      .def(nb::init<std::vector<TensorSource>, std::vector<uint64_t>, std::vector<int64_t>,
                    std::vector<int64_t>, int>(),
           "shards"_a, "multipliers"_a, "offsets"_a, "sizes"_a, "end_token"_a);
  nb::class_<GatedDeltaNetSpec>(m, "GatedDeltaNetSpec")
      .def(nb::init<int, int, int, int, int, bool, Floats, Floats, Floats>(), "key_heads"_a,
           "value_heads"_a, "key_size"_a, "value_size"_a, "taps"_a, "cycles_keys"_a,
           "convolution"_a, "decay"_a, "decay_bias"_a)
      .def_prop_ro("state_floats", &GatedDeltaNetSpec::state_floats);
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
  nb::class_<Norm>(m, "Norm").def(nb::init<int, Floats, Floats, float, int, bool, int>(), "in_"_a,
                                  "weight"_a, "bias"_a, "epsilon"_a, "out"_a, "add"_a, "run"_a = 0);
  nb::class_<Matmul>(m, "Matmul").def(nb::init<int, std::vector<Linear>, std::vector<int>, bool>());
  nb::class_<GatedMatmul>(m, "GatedMatmul").def(nb::init<int, Linear, Linear, Gating, int>());
  nb::class_<Activate>(m, "Activate").def(nb::init<int, int, Gating, int>());
  nb::class_<Slice>(m, "Slice").def(nb::init<int, int, int, int, int>());
  nb::class_<ScaleAdd>(m, "ScaleAdd").def(nb::init<int, float, float, int>());
  nb::class_<Reshape>(m, "Reshape").def(nb::init<int, int>());
  nb::class_<step::Pool>(m, "Pool").def(nb::init<int, Pooling, int>());
  nb::class_<Attend>(m, "Attend")
      .def(nb::init<AttentionSpec, int, int, int, int, int, int, int>(), "spec"_a, "cache"_a,
           "queries"_a, "keys"_a, "values"_a, "out"_a, "index_queries"_a = kNoRegister,
           "index_keys"_a = kNoRegister);
  nb::class_<HeadMatmul>(m, "HeadMatmul").def(nb::init<int, std::vector<Linear>, int>());
  nb::class_<Gather>(m, "Gather").def(nb::init<std::vector<int>, std::vector<int>, int>());
  nb::class_<Clamp>(m, "Clamp").def(nb::init<int, float, float, int>());
  nb::class_<MeanOfStreams>(m, "MeanOfStreams").def(nb::init<int, int>());
  nb::class_<SpreadToStreams>(m, "SpreadToStreams").def(nb::init<int, int, float, int, bool>());
  nb::class_<MatchStreams>(m, "MatchStreams").def(nb::init<int, int, int>());
  nb::class_<NGramEmbed>(m, "NGramEmbed").def(nb::init<NGramSpec, int>());
  nb::class_<CausalConv>(m, "CausalConv").def(nb::init<CausalConvSpec, int, int>());
  nb::class_<GatedDeltaNet>(m, "GatedDeltaNet")
      .def(nb::init<GatedDeltaNetSpec, int, int, int, int>());
  nb::class_<MoE>(m, "MoE").def(nb::init<MoESpec, int, int, int, bool>());

  nb::class_<DraftSpec>(m, "DraftSpec")
      .def(nb::init<Steps, Steps, Steps, int>(), "entry"_a, "layer"_a, "exit"_a, "output"_a);
  nb::class_<ModelSpec>(m, "ModelSpec")
      .def(nb::init<std::vector<int>, int, std::vector<KvShape>, Steps, std::vector<Steps>, Steps,
                    int, bool, bool, std::optional<DraftSpec>, int>(),
           "widths"_a, "carried"_a, "caches"_a, "entry"_a, "layers"_a, "exit"_a, "output"_a,
           "returns_rows"_a, "is_encoder"_a = false, "draft"_a = nb::none(), "context"_a = 0);
}

}  // namespace bellpull
