#include "model/spec.h"

#include "bindings/bindings.h"

namespace bellpull {

void bind_spec(nb::module_& m) {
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

}  // namespace bellpull
