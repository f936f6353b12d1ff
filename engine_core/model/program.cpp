#include "model/program.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "model/pooling.h"
#include "model/require.h"
#include "runtime/progress.h"

namespace bellpull {
namespace {

bool is_finite(float value) { return std::isfinite(value); }

void check_shape(const Linear& linear, int rows, int columns) {
  require(linear.source.rows == rows && linear.source.columns == columns &&
              (!linear.bias || std::ssize(*linear.bias) == rows),
          "a tensor has the wrong shape");
  int last = -1;
  for (const auto& low_rank : linear.adapters) {
    require(low_rank->rows == rows && low_rank->columns == columns &&
                std::exchange(last, low_rank->adapter) < low_rank->adapter,
            "an adapter has the wrong shape, or is out of order");
  }
}

// The row of a table with `count` rows that each of the window's rows takes.
std::vector<int> indices_by(EmbedBy by, const Window& window, int count) {
  std::vector<int> indices;
  for (const Span& span : window.spans) {
    for (int at = span.position; at < span.position + span.rows; ++at) {
      const int segment = span.second_text > 0 && at >= span.second_text ? 1 : 0;
      indices.push_back(by == EmbedBy::Position ? at : std::min(segment, count - 1));
    }
    require(indices.back() < count, "a span is longer than the model's table of positions");
  }
  return indices;
}

// An adapter's product is made apart from its matrix's.
Readers as_input_of(std::span<const Linear> all) {
  return {true, std::ranges::any_of(all, [](const Linear& l) { return !l.adapters.empty(); })};
}

auto key_of(const TensorSource& s) { return std::tuple(s.file.get(), s.offset, s.rows, s.columns); }

}  // namespace

CompiledProgram::CompiledProgram(Backend& backend, const ModelSpec& spec, OnLoaded on_loaded)
    : backend_(backend),
      on_loaded_(std::move(on_loaded)),
      context_(spec.context),
      widths_(spec.widths),
      all_caches_(spec.caches) {
  for (const int width : widths_) {
    require(width > 0, kMisfit);
    registers_.push_back(backend.make_rows(width));
    spares_.push_back(backend.make_rows(width));
  }
}

void CompiledProgram::compile(const Steps& steps, int given, Ops& into, Part part) {
  part_ = part;
  written_.clear();
  for (int index = 0; index < given; ++index) written_.insert(index);
  for (const AnyStep& step : steps) {
    op_ = &into.emplace_back();
    op_->run = std::visit([&](const auto& s) { return make(s); }, step);
    for (const auto& write : op_->writes) written_.insert(write.first);
  }
  const bool is_layer = part == Part::Body && given > 0;
  find_readers(std::span(into).last(steps.size()),
               is_layer ? given : static_cast<int>(widths_.size()));
}

// Anything may read the first `outliving` registers after these ops.
void CompiledProgram::find_readers(std::span<Op> ops, int outliving) const {
  std::vector<Readers> later(widths_.size());
  std::fill_n(later.begin(), outliving, kAllReaders);
  for (size_t left = ops.size(); left-- > 0;) {
    Op& op = ops[left];
    for (auto& [index, readers] : op.writes) {
      readers = std::exchange(later[index], {});
      readers.others |= op.reads.contains(index);
    }
    for (const auto& [index, as] : op.reads) later[index] |= as;
  }
}

void CompiledProgram::run(const Ops& ops, Window& window) {
  for (const Op& op : ops) {
    for (const auto& [index, readers] : op.writes) at(index).readers = readers;
    op.run(window);
    Progress::note();
  }
}

void CompiledProgram::allocate(const Pools& pools, int expert_slots) {
  if (!moe_specs_.empty()) {
    moe_ = std::make_unique<MoELayers>(backend_, moe_specs_, expert_slots, on_loaded_);
  }
  if (!draft_moe_specs_.empty()) {
    const int slots = expert_slots == 0 ? 0 : draft_moe_specs_[0].used;
    draft_moe_ = std::make_unique<MoELayers>(backend_, draft_moe_specs_, slots, on_loaded_);
  }
  cache_ = backend_.make_cache(caches_, pools);
  if (!recurrent_.empty()) states_ = backend_.make_states(recurrent_, pools.states);
}

void CompiledProgram::copy(std::span<const Copy> copies) {
  for (const auto [pool, source, target] : copies) {
    if (pool != Pool::kStates) {
      cache_->copy_page(pool == Pool::kSlidingPages, source, target);
    } else if (states_) {
      states_->copy(source, target);
    }
  }
}

Extents CompiledProgram::extents(Pool pool, int entry) const {
  if (pool != Pool::kStates) return cache_->extents(pool == Pool::kSlidingPages, entry);
  return states_ ? states_->extents(entry) : Extents{};
}

void CompiledProgram::read_ahead(const Window& window) {
  for (NGramTable& table : ngram_tables_) table.read_ahead(window);
}

void CompiledProgram::finish(Window& window) {
  if (moe_) moe_->finish(window);
  backend_.finish(window.timings.back());
}

int CompiledProgram::reads(int index, Readers as) {
  require(written_.contains(index), "a step reads a register that holds nothing");
  op_->reads[index] |= as;
  return widths_.at(index);
}

int CompiledProgram::writes(int index, bool add) {
  if (add) reads(index);
  op_->writes.try_emplace(index);
  return widths_.at(index);
}

const Matrix* CompiledProgram::matrix(const Linear& linear, int rows, int columns) {
  check_shape(linear, rows, columns);
  const auto table = tables_.find(key_of(linear.source));
  if (table != tables_.end() && !linear.bias && linear.adapters.empty()) return table->second;
  std::unique_ptr<Matrix> loaded = backend_.load(linear);
  const Matrix* result = loaded.get();
  weights_.push_back(std::move(loaded));
  if (part_ == Part::Exit && !linear.bias) tables_[key_of(linear.source)] = result;
  on_loaded_(linear.source);
  return result;
}

const RowBuffer* CompiledProgram::constant(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  std::unique_ptr<RowBuffer> made = backend_.make_rows(static_cast<int>(values.size()));
  backend_.upload(values, *made);
  const RowBuffer* result = made.get();
  weights_.push_back(std::move(made));
  return result;
}

CompiledProgram::Function CompiledProgram::make(const step::Embed& s) {
  op_->needs_every_row = true;
  const Matrix* table = matrix({s.table}, s.table.rows, writes(s.out));
  tables_[key_of(s.table)] = table;
  return
      [this, table, count = s.table.rows, scale = s.scale, out = s.out, by = s.by](Window& window) {
        if (by == EmbedBy::Token) {
          backend_.embed(*table, window.tokens, scale, at(out));
        } else {
          backend_.embed(*table, indices_by(by, window, count), scale, at(out));
        }
      };
}

CompiledProgram::Function CompiledProgram::make(const step::InputEmbeddings& s) {
  op_->needs_every_row = true;
  const bool is_partial = written_.contains(s.out);
  if (is_partial) reads(s.out, kAllReaders);  // the other rows stay as they are
  const size_t width = writes(s.out);
  return [this, s, is_partial, width](Window& window) {
    require(is_partial || (window.embeddings.size() == 1 && window.embeddings[0].first_row == 0 &&
                           window.embeddings[0].floats.size() == width * window.rows()),
            "an encoder needs a row of input for each token");
    for (const auto& [first_row, floats] : window.embeddings) {
      require(floats.size() % width == 0 && first_row >= 0 &&
                  first_row + (floats.size() / width) <= window.tokens.size(),
              "embeddings do not fit the window");
      if (is_partial) {
        backend_.write_rows(floats, first_row, at(s.out));
      } else {
        backend_.upload(floats, at(s.out));
      }
    }
  };
}

CompiledProgram::Function CompiledProgram::make(const step::Norm& s) {
  const int width = reads(s.in);
  const auto size = static_cast<int>(s.weight.size());
  const int run = s.run == 0 ? size : s.run;
  require(size > 0 && run > 0 && run % kSizeUnit == 0,
          "widths and head sizes must be multiples of 16");
  require(width % size == 0 && size % run == 0 && writes(s.out, s.add) == width &&
              (s.bias.empty() || s.bias.size() == s.weight.size()),
          kMisfit);
  return [this, in = s.in, weight = constant(s.weight), bias = constant(s.bias), run,
          epsilon = s.epsilon, out = s.out, add = s.add](Window&) {
    backend_.norm(at(in), *weight, bias, run, epsilon, at(out), add);
  };
}

CompiledProgram::Function CompiledProgram::make(const step::Matmul& s) {
  const int columns = reads(s.in, as_input_of(s.weights));
  require(s.weights.size() == s.outs.size(), kMisfit);
  std::vector<const Matrix*> weights;
  for (size_t index = 0; index < s.outs.size(); ++index) {
    require(s.outs[index] != s.in, kMisfit);
    weights.push_back(matrix(s.weights[index], writes(s.outs[index], s.add), columns));
  }
  return [this, in = s.in, weights, outs = s.outs, add = s.add](Window&) {
    std::vector<MatmulTarget> targets;
    targets.reserve(outs.size());
    for (size_t index = 0; index < outs.size(); ++index) {
      targets.push_back({*weights[index], at(outs[index])});
    }
    backend_.matmul(at(in), targets, add);
  };
}

CompiledProgram::Function CompiledProgram::make(const step::GatedMatmul& s) {
  const int columns = reads(s.in, as_input_of(std::array{s.gate, s.up}));
  const int rows = writes(s.out);
  require(s.in != s.out, kMisfit);
  const Matrix* gate = matrix(s.gate, rows, columns);
  const Matrix* up = matrix(s.up, rows, columns);
  return [this, in = s.in, gate, up, gating = s.gating, out = s.out](Window&) {
    backend_.gated_matmul(at(in), *gate, *up, gating, at(out));
  };
}

CompiledProgram::Function CompiledProgram::make(const step::Activate& s) {
  const int gates = reads(s.gate);
  const int width = s.up == kNoRegister ? gates : reads(s.up);
  require((gates == width || gates == 1) && writes(s.out) == width, kMisfit);
  return [this, s](Window&) { backend_.activate(at(s.gate), maybe(s.up), s.gating, at(s.out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::Slice& s) {
  const int width = reads(s.in);
  require(s.first >= 0 && s.size > 0 && s.first + s.size <= s.period && width % s.period == 0 &&
              writes(s.out) == width / s.period * s.size && s.in != s.out,
          kMisfit);
  return [this, s](Window&) { backend_.slice(at(s.in), s.first, s.size, s.period, at(s.out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::ScaleAdd& s) {
  require(reads(s.in) == writes(s.out, true), kMisfit);
  return [this, s](Window&) { backend_.scale_add(at(s.in), s.kept, s.added, at(s.out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::Reshape& s) {
  op_->needs_every_row = true;
  const int width = writes(s.out);
  require(width % reads(s.in) == 0, kMisfit);
  return [this, s, width](Window&) {
    const std::vector<float> floats = backend_.download(at(s.in));
    require(floats.size() % width == 0, "the window's rows do not fold evenly");
    backend_.upload(floats, at(s.out));
  };
}

CompiledProgram::Function CompiledProgram::make(const step::Pool& s) {
  const int width = reads(s.in);
  require(writes(s.out) == width && s.in != s.out, kMisfit);
  return [this, s, width](Window& window) {
    pool(backend_, window, s.pooling, at(s.in), width, at(s.out));
    backend_.set_adapters({});
  };
}

CompiledProgram::Function CompiledProgram::make(const step::HeadMatmul& s) {
  const auto count = static_cast<int>(s.weights.size());
  const int inputs = reads(s.in, {.matmuls = true});
  const int outputs = writes(s.out);
  require(count > 0 && inputs % count == 0 && outputs % count == 0 && s.in != s.out, kMisfit);
  std::vector<const Matrix*> matrices;
  for (const Linear& head : s.weights) {
    require(head.adapters.empty(), "one head's matrix cannot have an adapter");
    matrices.push_back(matrix(head, outputs / count, inputs / count));
  }
  std::unique_ptr<HeadMatrices> joined =
      backend_.join_heads(matrices, outputs / count, inputs / count);
  HeadMatrices* heads = joined.get();
  weights_.push_back(std::move(joined));
  return [this, heads, in = s.in, out = s.out](Window&) { heads->matmul(at(in), at(out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::Gather& s) {
  require(writes(s.out) == std::ssize(s.columns) && !s.ins.empty(), kMisfit);
  std::vector<std::pair<int, const RowBuffer*>> parts;  // each input, and what is taken from it
  int first = 0;
  for (const int in : s.ins) {
    const int end = first + reads(in);
    require(in != s.out && end < 1 << 24, kMisfit);
    std::vector<float> own;
    for (const int column : s.columns) {
      const int otherwise = parts.empty() ? kZeroColumn : kKeptColumn;
      own.push_back(
          static_cast<float>(first <= column && column < end ? column - first : otherwise));
    }
    parts.emplace_back(in, constant(own));
    first = end;
  }
  require(std::ranges::min(s.columns) >= kZeroColumn && std::ranges::max(s.columns) < first,
          kMisfit);
  return [this, parts, out = s.out](Window&) {
    for (const auto& [in, columns] : parts) backend_.gather(at(in), *columns, at(out));
  };
}

CompiledProgram::Function CompiledProgram::make(const step::Clamp& s) {
  require(reads(s.in) == writes(s.out), kMisfit);
  return [this, s](Window&) { backend_.clamp(at(s.in), s.least, s.most, at(s.out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::MeanOfStreams& s) {
  require(reads(s.in) % writes(s.out) == 0 && s.in != s.out, kMisfit);
  return [this, s](Window&) { backend_.mean_of_streams(at(s.in), at(s.out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::SpreadToStreams& s) {
  require(int64_t{reads(s.in)} * reads(s.weights) == writes(s.out, s.add) && s.in != s.out &&
              s.weights != s.out,
          kMisfit);
  return [this, s](Window&) {
    backend_.spread_to_streams(at(s.in), at(s.weights), s.scale, at(s.out), s.add);
  };
}

CompiledProgram::Function CompiledProgram::make(const step::MatchStreams& s) {
  const int width = reads(s.a);
  require(reads(s.b) == width && width % (writes(s.out) * kSizeUnit) == 0, kMisfit);
  return [this, s](Window&) { backend_.match_streams(at(s.a), at(s.b), at(s.out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::MoE& s) {
  const bool is_counted = part_ != Part::Draft;
  op_->needs_every_row = is_counted;  // so that lookups always number rows x layers x experts used
  std::vector<MoESpec>& specs = is_counted ? moe_specs_ : draft_moe_specs_;
  const MoESpec& m = specs.emplace_back(s.spec);
  const MoESpec& first = specs[0];
  const int width = reads(s.in, kAllReaders);
  require(reads(s.logits) == std::ssize(m.experts) && 0 < m.used &&
              m.used <= std::ssize(m.experts) &&
              (m.scales.empty() || m.scales.size() == m.experts.size()),
          "a layer's experts do not fit its router");
  if (const auto& r = m.sigmoid) {
    const auto count = static_cast<int>(m.experts.size());
    require(r->bias.size() == m.experts.size() && std::ranges::all_of(r->bias, is_finite) &&
                0 < r->groups_used && r->groups_used <= r->groups &&
                r->groups <= kMaxExpertGroups && count % r->groups == 0 && count / r->groups >= 2 &&
                m.used <= count / r->groups * r->groups_used,
            "a layer's groups of experts do not fit its router");
  }
  require(m.experts.size() == first.experts.size() && m.used == first.used,
          "the layers differ in their experts");
  const TensorSource& shape = first.experts[0][kGate].source;
  require(writes(s.out, s.add) == width && shape.columns == width, kMisfit);
  for (const ExpertSpec& expert : m.experts) {
    check_shape(expert[kGate], shape.rows, width);
    check_shape(expert[kUp], shape.rows, width);
    check_shape(expert[kDown], width, shape.rows);
    require(std::ranges::all_of(expert, [](const Linear& part) { return part.adapters.empty(); }),
            "an expert cannot have an adapter");
  }
  return [this, &moe = is_counted ? moe_ : draft_moe_, layer = static_cast<int>(specs.size()) - 1,
          in = s.in, logits = s.logits, out = s.out, add = s.add](Window& window) {
    moe->run(layer, at(in), at(logits), at(out), add, window);
  };
}

}  // namespace bellpull
