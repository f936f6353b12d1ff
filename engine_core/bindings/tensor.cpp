#include "model/tensor.h"

#include "bindings/bindings.h"

namespace bellpull {

void bind_tensor(nb::module_& m) {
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
}

}  // namespace bellpull
