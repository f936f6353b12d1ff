#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "model/backend.h"
#include "model/moe.h"
#include "model/ngram_table.h"

namespace bellpull {

inline constexpr int kSizeUnit = 16;  // of every size that a kernel steps through
inline constexpr const char* kMisfit = "the model's shapes do not fit together";

// Turns steps into calls of a back end, and owns their weights, registers and memory.
//
// The kernels trust the shapes, so they are checked here whatever the caller has checked.
// sequence_steps.cpp has the steps that look back along a sequence.
class CompiledProgram {
 public:
  using Function = std::function<void(Window&)>;
  struct Op {
    Function run;
    std::map<int, Readers> reads;   // by register: how it reads it
    std::map<int, Readers> writes;  // by register: how later ops do
    bool needs_every_row = false;   // false if the rows that have outputs are enough
  };
  using Ops = std::vector<Op>;

  CompiledProgram(Backend& backend, const ModelSpec& spec, OnLoaded on_loaded);

  // What some steps are a part of. The draft layer shares an exit's matrices, and its experts are
  // apart from those of the model, whose lookups are counted.
  enum class Part : uint8_t { Body, Exit, Draft };
  // Loads the steps' weights. The first `given` registers count as written before the first step.
  void compile(const Steps& steps, int given, Ops& into, Part part = Part::Body);
  // Call once, after the last steps are compiled.
  void allocate(const Pools& pools, int expert_slots);

  void run(const Ops& ops, Window& window);
  void copy(std::span<const Copy> copies);
  [[nodiscard]] Extents extents(Pool pool, int entry) const;
  void read_ahead(const Window& window);
  void finish(Window& window);
  [[nodiscard]] std::unique_ptr<RowBuffer>& rows(int index) { return registers_[index]; }
  // A second buffer of the same width, to select rows into.
  [[nodiscard]] std::unique_ptr<RowBuffer>& spare(int index) { return spares_[index]; }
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
  Function make(const step::HeadMatmul& s);
  Function make(const step::Gather& s);
  Function make(const step::Clamp& s);
  Function make(const step::MeanOfStreams& s);
  Function make(const step::SpreadToStreams& s);
  Function make(const step::MatchStreams& s);
  Function make(const step::NGramEmbed& s);
  Function make(const step::CausalConv& s);
  void find_readers(std::span<Op> ops, int outliving) const;
  void check_indexer(const step::Attend& s);

  // These note a register's use by the step being compiled, and return its width.
  int reads(int index, Readers as = {.others = true});
  int writes(int index, bool add = false);
  RowBuffer& at(int index) { return *registers_[index]; }
  RowBuffer* maybe(int index) { return index == kNoRegister ? nullptr : registers_[index].get(); }
  const Matrix* matrix(const Linear& linear, int rows, int columns);
  const RowBuffer* constant(const std::vector<float>& values);

  Backend& backend_;
  OnLoaded on_loaded_;
  int context_;
  std::vector<int> widths_;
  std::vector<KvShape> all_caches_;
  std::vector<std::unique_ptr<RowBuffer>> registers_, spares_;
  std::vector<std::unique_ptr<Resource>> weights_;
  // Embedding tables and the exit's matrices by their place in a file, so that a tied or shared
  // output head is loaded only once.
  std::map<std::tuple<const formats::File*, int64_t, int, int>, const Matrix*> tables_;

  Op* op_ = nullptr;  // being compiled
  Part part_ = Part::Body;
  std::set<int> written_;
  std::map<int, int> cache_layers_;  // from an index in `all_caches_` to one in `caches_`
  std::vector<KvShape> caches_;
  std::vector<RecurrentSpec> recurrent_;
  std::vector<MoESpec> moe_specs_, draft_moe_specs_;
  std::list<NGramTable> ngram_tables_;

  std::unique_ptr<KvCache> cache_;
  std::unique_ptr<States> states_;
  std::unique_ptr<MoELayers> moe_, draft_moe_;
};

}  // namespace bellpull
