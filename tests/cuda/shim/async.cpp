// Dynamic shared memory, and the work that a thread starts and later waits for. That work is done
// as late as the wait allows, so a wait that is missing or too lax gives a wrong result.
#include <algorithm>
#include <deque>

#include "shim.h"

namespace shim {
namespace {

template <class Work>
class Groups {
 public:
  void add(const Work& work) { all_.push_back({committed_, work}); }
  void commit() { ++committed_; }
  [[nodiscard]] bool is_empty() const { return all_.empty(); }
  void clear() { all_.clear(); }

  template <class Do>
  void wait(int pending, const Do& do_it) {
    for (; !all_.empty() && all_.front().group + pending < committed_; all_.pop_front()) {
      do_it(all_.front().work);
    }
  }

 private:
  struct Entry {
    long group;
    Work work;
  };
  std::deque<Entry> all_;
  long committed_ = 0;
};

struct Copy {
  uint4* to;
  uint4 bytes;
};

struct Product {
  float (*sums)[4];
  int octets;
  uint4 a;
  const uint4* b;
};

struct Pending {
  Groups<Copy> copies;
  Groups<Product> products;
};

auto& pending = *new std::vector<Pending>(1024);  // by thread
alignas(1024) char shared[227U << 10U];
size_t shared_bytes = 0;

}  // namespace

void clear_dynamic_shared(size_t bytes) {
  std::fill_n(shared, shared_bytes = bytes, static_cast<char>(0xFF));
  for (Pending& own : std::span(pending).first(blockDim.x)) {
    own.copies.clear();
    own.products.clear();
  }
}

void require_nothing_pending() {
  const Pending& own = pending[threadIdx.x];
  if (!own.copies.is_empty() || !own.products.is_empty()) trap("a thread ended before its work");
}

// The target is spoilt at once, which shows if another warp still reads it.
void copy_async(uint4* to, const uint4* from) {
  if (from != nullptr) check_load(from, sizeof *from);
  *to = {~0U, ~0U, ~0U, ~0U};
  pending[threadIdx.x].copies.add({to, from == nullptr ? uint4{} : *from});
}

void warpgroup_mma(float (*sums)[4], int octets, uint4 a, const uint4* b) {
  pending[threadIdx.x].products.add({sums, octets, a, b});
}

void wait_for_warpgroup_mmas(int groups) {
  pending[threadIdx.x].products.wait(
      groups, [](const Product& p) { multiply(p.sums, p.octets, p.a, {}, p.b, __LINE__); });
}

}  // namespace shim

namespace bellpull::cuda {

uint4* dynamic_shared(size_t bytes) {
  if (bytes > shim::shared_bytes) shim::trap("the launch has too little shared memory");
  return reinterpret_cast<uint4*>(shim::shared);
}

void wait_for_copies(int pending) {
  shim::pending[threadIdx.x].copies.wait(pending, [](const shim::Copy& c) { *c.to = c.bytes; });
}

void commit_copies() { shim::pending[threadIdx.x].copies.commit(); }
void commit_warpgroup_mmas() { shim::pending[threadIdx.x].products.commit(); }
bool has_warpgroups() { return shim::machine().devices[shim::running_device].capability == 90; }

}  // namespace bellpull::cuda
