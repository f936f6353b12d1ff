#include "bindings/bindings.h"
#include "model/sizes.h"

// Raised whenever a change to the arithmetic changes any bit of any result, and whenever a page
// or a state is laid out otherwise, since stored pages are found by it.
constexpr int kKernelVersion = 5;

NB_MODULE(_core, m) {
  nanobind::set_leak_warnings(false);  // a server ends with its objects alive
  m.attr("PAGE_TOKENS") = bellpull::kPageTokens;
  m.attr("KERNEL_VERSION") = kKernelVersion;
  bellpull::bind_tensor(m);
  bellpull::bind_spec(m);
  bellpull::bind_devices(m);
  bellpull::bind_pipeline(m);
}
