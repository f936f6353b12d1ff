#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "model/backend.h"
#include "model/mixture.h"

namespace bellpull {

using OnLoaded = std::function<void(const TensorSource&)>;

// Turns steps into calls of a back end, and owns their weights, registers and memory.
//
// The kernels trust the shapes, so they are checked here whatever the caller has checked.
class Program {
 public:
  struct Op {
    std::function<void(Window&)> run;
    std::vector<int> reads, writes;
    bool needs_every_row = false;  // and not only those that are drawn from
  };
  using Ops = std::vector<Op>;

  Program(Backend& backend, const ModelSpec& spec, OnLoaded on_loaded);

  // Loads the steps' weights. Only the first `given` registers hold anything before them.
  void compile(const Steps& steps, int given, Ops& into);
  // Call once, after the last steps are compiled.
  void allocate(const Pools& pools, int expert_slots);

  void copy(std::span<const Copy> copies);
  void finish(Window& window);
  [[nodiscard]] std::unique_ptr<Rows>& rows(int index) { return registers_[index]; }
  [[nodiscard]] bool is_written(int index) const { return written_.contains(index); }

 private:
  using Run = std::function<void(Window&)>;

  Run make(const step::Embed& s);
  Run make(const step::Inject& s);
  Run make(const step::Norm& s);
  Run make(const step::Multiply& s);
  Run make(const step::MultiplyGated& s);
  Run make(const step::Activate& s);
  Run make(const step::Slice& s);
  Run make(const step::Blend& s);
  Run make(const step::Fold& s);
  Run make(const step::Attend& s);
  Run make(const step::Recur& s);
  Run make(const step::Mix& s);

  // These note a register's use by the step being compiled, and return its width.
  int reads(int index);
  int writes(int index, bool add = false);
  Rows& at(int index) { return *registers_[index]; }
  Rows* maybe(int index) { return index == kNoRegister ? nullptr : registers_[index].get(); }
  const Matrix* matrix(const Linear& linear, int rows, int columns);
  const Rows* constant(const std::vector<float>& values);

  Backend& backend_;
  OnLoaded on_loaded_;
  std::vector<int> widths_;
  std::vector<KvShape> all_caches_;
  std::vector<std::unique_ptr<Rows>> registers_;
  std::vector<std::unique_ptr<Resource>> weights_;
  // An embedding may be the output head too.
  std::map<std::tuple<const formats::File*, int64_t, int, int>, const Matrix*> tables_;

  Op* op_ = nullptr;  // being compiled
  std::set<int> written_;
  std::map<int, int> cache_layers_;  // from the model's caches to `caches_`
  std::vector<KvShape> caches_;
  std::vector<RecurrentSpec> recurrences_;
  std::vector<MixtureSpec> mixtures_;

  std::unique_ptr<KvCache> cache_;
  std::unique_ptr<States> states_;
  std::unique_ptr<Mixture> mixture_;
};

}  // namespace bellpull
