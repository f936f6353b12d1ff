#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>
#include <vector>

namespace bellpull {

namespace nb = nanobind;
using namespace nb::literals;

using FloatArray = nb::ndarray<const float, nb::numpy, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// Of a vector or a span.
template <class Values>
nb::bytes to_bytes(const Values& all) {
  return nb::bytes(all.data(), all.size() * sizeof(typename Values::value_type));
}

class Backend;

// A back end is made later, on the thread of the stage that will use it.
struct BackendMaker {
  std::function<std::unique_ptr<Backend>()> make;
};

void bind_devices(nb::module_& m);
void bind_tensor(nb::module_& m);
void bind_spec(nb::module_& m);
void bind_pipeline(nb::module_& m);

}  // namespace bellpull
