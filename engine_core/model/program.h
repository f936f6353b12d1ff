#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "model/backend.h"
#include "model/moe.h"

namespace bellpull {

// Turns steps into calls of a back end, and owns their weights, registers and memory.
//
// The kernels trust the shapes, so they are checked here whatever the caller has checked.
class CompiledProgram {
 public:
  using Function = std::function<void(Window&)>;
  struct Op {
    Function run;
    std::vector<int> reads, writes;
    bool needs_every_row = false;  // false if the rows that have outputs are enough
  };
  using Ops = std::vector<Op>;

  CompiledProgram(Backend& backend, const ModelSpec& spec, OnLoaded on_loaded);

  // Loads the steps' weights. The first `given` registers count as written before the first step.
  void compile(const Steps& steps, int given, Ops& into);
  // Call once, after the last steps are compiled.
  void allocate(const Pools& pools, int expert_slots);

  void copy(std::span<const Copy> copies);
  [[nodiscard]] Extents extents(Pool pool, int entry) const;
  void finish(Window& window);
  [[nodiscard]] std::unique_ptr<RowBuffer>& rows(int index) { return registers_[index]; }
  [[nodiscard]] bool is_written(int index) const { return written_.contains(index); }

 private:
  Function make(const step::Embed& s);
  Function make(const step::InputEmbeddings& s);
  Function make(const step::Norm& s);
  Function make(const step::Matmul& s);
  Function make(const step::GatedMatmul& s);
  Function make(const step::Activate& s);
  Function make(const step::Slice& s);
  Function make(const step::ScaleAdd& s);
  Function make(const step::Reshape& s);
  Function make(const step::Pool& s);
  Function make(const step::Attend& s);
  Function make(const step::GatedDeltaNet& s);
  Function make(const step::MoE& s);

  // These note a register's use by the step being compiled, and return its width.
  int reads(int index);
  int writes(int index, bool add = false);
  RowBuffer& at(int index) { return *registers_[index]; }
  RowBuffer* maybe(int index) { return index == kNoRegister ? nullptr : registers_[index].get(); }
  const Matrix* matrix(const Linear& linear, int rows, int columns);
  const RowBuffer* constant(const std::vector<float>& values);

  Backend& backend_;
  OnLoaded on_loaded_;
  std::vector<int> widths_;
  std::vector<KvShape> all_caches_;
  std::vector<std::unique_ptr<RowBuffer>> registers_;
  std::vector<std::unique_ptr<Resource>> weights_;
  // The embedding tables by their place in a file, so that a tied output head is loaded only once.
  std::map<std::tuple<const formats::File*, int64_t, int, int>, const Matrix*> tables_;

  Op* op_ = nullptr;  // being compiled
  std::set<int> written_;
  std::map<int, int> cache_layers_;  // from an index in `all_caches_` to one in `caches_`
  std::vector<KvShape> caches_;
  std::vector<GatedDeltaNetSpec> delta_nets_;
  std::vector<MoESpec> moe_specs_;

  std::unique_ptr<KvCache> cache_;
  std::unique_ptr<States> states_;
  std::unique_ptr<MoELayers> moe_;
};

}  // namespace bellpull
