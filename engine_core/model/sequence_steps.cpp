// The steps of a CompiledProgram that look back along a sequence.
#include <algorithm>

#include "model/program.h"
#include "model/require.h"

namespace bellpull {
namespace {

bool is_head_size(int size, int most = kMaxHeadSize) {
  return size > 0 && size % kSizeUnit == 0 && size <= most;
}

void check_heads(const KvShape& kv, const AttentionSpec& a) {
  require(is_head_size(kv.value_size()) && is_head_size(kv.head_size, kMaxKeySize),
          "the head size must be a multiple of 16, and 512 at most");
  const auto pairs = std::ssize(a.rope_frequencies);
  auto is_axis = [](int axis) { return 0 <= axis && axis < kRopeAxes; };
  require(a.heads > 0 && kv.kv_heads > 0 && a.heads % kv.kv_heads == 0 && kv.sliding_window >= 0 &&
              kv.latent >= 0 && kv.latent < kv.head_size && pairs * 2 <= kv.head_size - kv.latent &&
              (a.rope_axes.empty() || std::ssize(a.rope_axes) == pairs) &&
              std::ranges::all_of(a.rope_axes, is_axis) && a.growth_period > 0 &&
              (a.sinks.empty() || std::ssize(a.sinks) == a.heads),
          "a layer's heads do not fit together");
}

void check_whole_grids(const Window& window) {
  for (const Span& span : window.spans) {
    const int end = span.position + span.rows;
    require(end_of_grid(span.grids, end - 1) == end, "a span ends inside an image");
  }
}

}  // namespace

void CompiledProgram::check_indexer(const step::Attend& s) {
  const KvShape& kv = all_caches_[s.cache];
  if (!s.spec.indexer) {
    require(kv.index_size == 0 && s.index_queries == kNoRegister && s.index_keys == kNoRegister,
            kMisfit);
    return;
  }
  const Indexer& indexer = *s.spec.indexer;
  require(0 < kv.index_group && kPageTokens % kv.index_group == 0,
          "an indexer's groups must have 1, 2, 4, 8 or 16 positions");
  require(is_head_size(kv.index_size) && std::ssize(indexer.key_norm) == kv.index_size &&
              std::ssize(s.spec.rope_frequencies) * 2 <= kv.index_size && indexer.groups > 0 &&
              indexer.groups < 1 << 20 && reads(s.index_keys) == kv.index_size &&
              writes(s.index_queries, true) == int64_t{indexer.heads} * kv.index_size,
          kMisfit);
  require(kv.sliding_window == 0 && kv.latent == 0 && s.keys != kNoRegister && s.spec.causal &&
              !s.spec.sees_whole_grids && s.spec.sinks.empty(),
          "only plain causal attention can have an indexer");
}

CompiledProgram::Function CompiledProgram::make(const step::Attend& s) {
  op_->needs_every_row = true;
  const KvShape& kv = all_caches_.at(s.cache);
  step::Attend own = s;
  if (0 < context_ && context_ <= s.spec.short_context)
    own.spec.rope_frequencies = s.spec.short_frequencies;
  check_heads(kv, own.spec);
  check_indexer(own);
  require(writes(s.queries, true) == s.spec.heads * kv.head_size &&
              writes(s.out) == s.spec.heads * kv.value_size() && s.out != s.queries,
          kMisfit);
  if (s.keys == kNoRegister) {
    require(s.values == kNoRegister && cache_layers_.contains(s.cache),
            "a layer is in another stage than the keys and values that it reads");
  } else {
    const int keys = kv.kv_heads * kv.head_size;
    require(writes(s.keys, true) == keys && s.keys != s.values &&
                (kv.latent > 0 ? s.values == kNoRegister : reads(s.values) == keys),
            kMisfit);
    if (cache_layers_.emplace(s.cache, caches_.size()).second) caches_.push_back(kv);
  }
  return [this, own, layer = cache_layers_[s.cache]](Window& window) {
    if (own.spec.sees_whole_grids) check_whole_grids(window);
    backend_.attend(*cache_, layer, own.spec,
                    {at(own.queries), maybe(own.keys), maybe(own.values), maybe(own.index_queries),
                     maybe(own.index_keys)},
                    at(own.out));
  };
}

CompiledProgram::Function CompiledProgram::make(const step::GatedDeltaNet& s) {
  op_->needs_every_row = true;
  const GatedDeltaNetSpec& r = s.spec;
  require(
      is_head_size(r.key_size) && is_head_size(r.value_size) && 1 < r.taps && r.taps <= kMaxTaps,
      "a recurrent layer's heads or its convolution have a size that is not supported");
  require(r.key_heads > 0 && r.value_heads % r.key_heads == 0 &&
              writes(s.in, true) == r.channels() && reads(s.a) == r.value_heads &&
              reads(s.b) == r.value_heads && writes(s.out) == r.value_heads * r.value_size &&
              std::ssize(r.convolution) == int64_t{r.taps} * r.channels() &&
              std::ssize(r.decay) == r.value_heads && std::ssize(r.decay_bias) == r.value_heads,
          kMisfit);
  recurrent_.emplace_back(r);
  return [this, layer = static_cast<int>(recurrent_.size()) - 1, in = s.in, a = s.a, b = s.b,
          out = s.out](Window& window) {
    states_->advance(window, layer, at(in), at(a), at(b), at(out));
  };
}

CompiledProgram::Function CompiledProgram::make(const step::CausalConv& s) {
  op_->needs_every_row = true;
  const CausalConvSpec& c = s.spec;
  require(0 < c.taps && c.taps <= kMaxTaps && 0 < c.dilation && c.dilation <= kMaxTaps,
          "a convolution has a size that is not supported");
  require(reads(s.in) == c.channels && writes(s.out, true) == c.channels && s.in != s.out &&
              c.channels % kSizeUnit == 0 && std::ssize(c.weights) == int64_t{c.taps} * c.channels,
          kMisfit);
  recurrent_.emplace_back(c);
  return [this, layer = static_cast<int>(recurrent_.size()) - 1, in = s.in,
          out = s.out](Window& window) { states_->convolve(window, layer, at(in), at(out)); };
}

CompiledProgram::Function CompiledProgram::make(const step::NGramEmbed& s) {
  op_->needs_every_row = true;
  const NGramTable& table = ngram_tables_.emplace_back(s.spec);
  require(writes(s.out) == table.width(), kMisfit);
  return [this, &table, out = s.out](Window&) { backend_.upload(table.read(), at(out)); };
}

}  // namespace bellpull
