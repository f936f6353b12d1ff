// bellpull._testing: what tests and benchmarks need of C++, and a server does not.
#include "bare_matmuls.h"
#include "bindings/bindings.h"
#include "paced_stage.h"
#include "runtime/pipeline.h"

namespace bellpull {
namespace {

// Stage threads must be able to drop a Pace without the GIL.
struct PaceHandle {
  std::shared_ptr<Pace> pace = std::make_shared<Pace>();
};

void bind_paced_stage(nb::module_& m) {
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
  m.def(
      "paced_stage",
      [](const PaceHandle& handle, int vocabulary) {
        auto make = [pace = handle.pace, vocabulary] {
          return std::make_unique<PacedStage>(pace, vocabulary);
        };
        return StageSpec{make, {}};
      },
      "pace"_a, "vocabulary"_a);
}

void bind_bare_matmuls(nb::module_& m) {
  using cpu::BareMatmuls;
  nb::class_<BareMatmuls>(m, "BareMatmuls")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("load", &BareMatmuls::load, "source"_a, "in_place"_a = false, Unlocked())
      .def("weights", [](BareMatmuls& self, int matrix) { return to_bytes(self.weights(matrix)); })
      .def("matmul",
           [](BareMatmuls& self, int matrix, const FloatArray& in) {
             return to_bytes(self.matmul(matrix, {in.data(), in.size()}));
           })
      .def("run", &BareMatmuls::run, "groups"_a, Unlocked())
      .def("read_memory", &BareMatmuls::read_memory, Unlocked());
}

}  // namespace
}  // namespace bellpull

NB_MODULE(_testing, m) {
  nanobind::module_::import_("bellpull._core");  // for StageSpec and TensorSource
  bellpull::bind_paced_stage(m);
  bellpull::bind_bare_matmuls(m);
}
