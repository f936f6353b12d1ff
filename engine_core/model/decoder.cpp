#include "model/decoder.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace bellpull {
namespace {

// Bounds the logits held at once when a whole prompt is scored.
constexpr size_t kLogitRows = 32;

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

bool has_shape(const TensorSource& matrix, int rows, int columns) {
  return matrix.rows == rows && matrix.columns == columns;
}

void check_mlps(const LayerSpec& layer, const LayerSpec& first, int width) {
  const auto count = static_cast<int>(layer.mlps.size());
  const bool is_routed = layer.router && has_shape(*layer.router, count, width) &&
                         0 < layer.experts_used && layer.experts_used <= count;
  require(first.router ? is_routed : count == 1, "a layer's experts do not fit its router");
  require(layer.mlps.size() == first.mlps.size() && layer.experts_used == first.experts_used,
          "the layers differ in their experts");
  const int hidden = first.mlps[0][kGate].rows;
  for (const ExpertSpec& mlp : layer.mlps) {
    require(has_shape(mlp[kGate], hidden, width) && has_shape(mlp[kUp], hidden, width) &&
                has_shape(mlp[kDown], width, hidden),
            "an MLP's tensor has the wrong shape");
  }
}

// The kernels trust these sizes, so they are checked here whatever the caller has checked.
void check_shapes(const ModelSpec& spec) {
  const int width = spec.embedding.columns;
  require(std::ssize(spec.final_norm) == width, "the final norm has the wrong size");
  require(!spec.head || has_shape(*spec.head, spec.embedding.rows, width),
          "the output head has the wrong shape");
  const LayerSpec& first = spec.layers.at(0);
  for (const LayerSpec& layer : spec.layers) {
    const AttentionSpec& a = layer.attention;
    require(a.heads > 0 && a.kv_heads > 0 && a.heads % a.kv_heads == 0 && a.head_size > 0 &&
                std::ssize(a.rope_frequencies) * 2 == a.head_size,
            "a layer's heads do not fit together");
    const int queries = a.heads * a.head_size;
    const int keys = a.kv_heads * a.head_size;
    check_mlps(layer, first, width);
    require(queries == first.query.rows && keys == first.key.rows, "the layers differ in width");
    require(has_shape(layer.query, queries, width) && has_shape(layer.key, keys, width) &&
                has_shape(layer.value, keys, width) && has_shape(layer.output, width, queries) &&
                std::ssize(layer.mlp_norm) == width && std::ssize(layer.attention_norm) == width,
            "a layer's tensor has the wrong shape");
  }
}

std::vector<int> drawn_rows(const Window& window) {
  std::vector<int> rows;
  for (const Draw& draw : window.draws) {
    if (rows.empty() || rows.back() != draw.row) rows.push_back(draw.row);
  }
  return rows;
}

}  // namespace

Decoder::Decoder(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end,
                 int pages, int expert_slots,
                 const std::function<void(const TensorSource&)>& on_loaded)
    : backend_(std::move(backend)),
      vocabulary_(spec.embedding.rows),
      pages_(pages),
      epsilon_(spec.norm_epsilon),
      embedding_scale_(spec.embedding_scale) {
  require(0 <= first && first < end && end <= std::ssize(spec.layers), "a stage has no layers");
  check_shapes(spec);
  const int width = spec.embedding.columns;
  auto matrix = [&](const TensorSource& source) {
    std::shared_ptr<Matrix> loaded = backend_->load(source);
    on_loaded(source);
    return loaded;
  };
  auto vector = [&](const std::vector<float>& values) {
    auto rows = backend_->make_rows(width);
    backend_->upload(values, *rows);
    return rows;
  };

  if (first == 0) embedding_ = matrix(spec.embedding);
  std::vector<AttentionSpec> attention;
  for (int index = first; index < end; ++index) {
    const LayerSpec& l = spec.layers[index];
    layers_.push_back({vector(l.attention_norm),
                       vector(l.mlp_norm),
                       matrix(l.query),
                       matrix(l.key),
                       matrix(l.value),
                       matrix(l.output),
                       {}});
    for (size_t part = 0; part < kMlpParts && !l.router; ++part) {
      layers_.back().mlp[part] = matrix(l.mlps[0][part]);
    }
    attention.push_back(l.attention);
  }
  if (spec.layers[0].router) {
    const auto own = std::span(spec.layers).subspan(first, end - first);
    mixture_ = std::make_unique<Mixture>(*backend_, own, expert_slots, on_loaded);
  }
  if (end == std::ssize(spec.layers)) {
    final_norm_ = vector(spec.final_norm);
    head_ = !spec.head && embedding_ ? embedding_ : matrix(spec.head.value_or(spec.embedding));
  }
  cache_ = backend_->make_cache(attention, pages);

  const LayerSpec& shape = spec.layers[first];
  residual_ = backend_->make_rows(width);
  normed_ = backend_->make_rows(width);
  queries_ = backend_->make_rows(shape.query.rows);
  keys_ = backend_->make_rows(shape.key.rows);
  values_ = backend_->make_rows(shape.value.rows);
  attended_ = backend_->make_rows(shape.query.rows);
  hidden_ = backend_->make_rows(shape.mlps[0][kGate].rows);
  logits_ = backend_->make_rows(vocabulary_);
}

void Decoder::check(const Window& window) const {
  auto is_token = [&](int token) { return 0 <= token && token < vocabulary_; };
  auto is_page = [&](int page) { return 0 <= page && page < pages_; };
  auto tokens_known = [&](const std::vector<int>& all) {
    return std::all_of(all.begin(), all.end(), is_token);
  };
  require(window.rows() > 0, "the window is empty");
  require(tokens_known(window.tokens), "a token is outside the vocabulary");
  for (const Span& span : window.spans) {
    require(span.position >= 0 && span.position + span.rows <= std::ssize(span.pages) * kPageTokens,
            "a span has too few pages");
    require(std::all_of(span.pages.begin(), span.pages.end(), is_page),
            "a page is outside the pool");
  }
  for (auto [from, to] : window.page_copies) {
    require(is_page(from) && is_page(to) && from != to, "a page is outside the pool");
  }
  int row = 0;
  for (const Draw& draw : window.draws) {
    require(row <= draw.row && draw.row < window.rows(), "draws must follow the window's rows");
    row = draw.row;
    bool known =
        draw.given < vocabulary_ && tokens_known(draw.recent) && tokens_known(draw.generated);
    for (auto [token, bias] : draw.sampling.logit_bias) known = known && is_token(token);
    require(known, "a token is outside the vocabulary");
  }
}

void Decoder::receive(Window& window) {
  if (embedding_) {
    check(window);
  } else {
    backend_->upload(window.handoff.floats, *residual_);
  }
}

void Decoder::run(Window& window) {
  for (auto [from, to] : window.page_copies) backend_->copy_page(*cache_, from, to);
  backend_->begin(window);
  if (embedding_) backend_->embed(*embedding_, window.tokens, embedding_scale_, *residual_);
  const int last = static_cast<int>(layers_.size()) - 1;
  for (int index = 0; index < last; ++index) {
    attend(index);
    finish_layer(index, window);
  }
  attend(last);
  if (!head_) {
    finish_layer(last, window);
    backend_->download(*residual_, window.handoff.floats);
    return;
  }

  // Every key and value is stored by now, so only rows that are drawn from matter. Experts get
  // every row all the same, which keeps a request's lookups at rows x layers x experts used.
  if (mixture_) finish_layer(last, window);
  const std::vector<int> rows = drawn_rows(window);
  if (rows.empty()) return;
  if (std::ssize(rows) < window.rows()) {
    keep_rows(rows, residual_, normed_);
    keep_rows(rows, attended_, queries_);
  }
  if (!mixture_) finish_layer(last, window);
  draw(window, rows);
}

void Decoder::attend(int index) {
  const Layer& layer = layers_[index];
  backend_->norm(*residual_, *layer.attention_norm, epsilon_, *normed_);
  backend_->multiply(*normed_,
                     {{*layer.query, *queries_}, {*layer.key, *keys_}, {*layer.value, *values_}});
  backend_->attend(*cache_, index, *queries_, *keys_, *values_, *attended_);
}

void Decoder::finish_layer(int index, Window& window) {
  const Layer& layer = layers_[index];
  backend_->multiply_add(*attended_, *layer.output, *residual_);
  backend_->norm(*residual_, *layer.mlp_norm, epsilon_, *normed_);
  if (mixture_) {
    mixture_->add(index, *normed_, *residual_, window);
    return;
  }
  backend_->multiply_gated(*normed_, *layer.mlp[kGate], *layer.mlp[kUp], *hidden_);
  backend_->multiply_add(*hidden_, *layer.mlp[kDown], *residual_);
}

void Decoder::keep_rows(std::span<const int> rows, std::unique_ptr<Rows>& of,
                        std::unique_ptr<Rows>& via) {
  backend_->select(*of, rows, *via);
  std::swap(of, via);
}

void Decoder::draw(Window& window, std::span<const int> rows) {
  backend_->norm(*residual_, *final_norm_, epsilon_, *normed_);
  auto next = window.draws.begin();
  for (size_t start = 0; start < rows.size(); start += kLogitRows) {
    const auto batch = rows.subspan(start, std::min(kLogitRows, rows.size() - start));
    std::vector<int> indices(batch.size());
    std::iota(indices.begin(), indices.end(), static_cast<int>(start));
    backend_->select(*normed_, indices, *residual_);
    backend_->multiply(*residual_, {{*head_, *logits_}});
    const auto end =
        std::find_if(next, window.draws.end(), [&](const Draw& d) { return d.row > batch.back(); });
    backend_->sample(*logits_, batch, {next, end}, window.keep_logits);
    next = end;
  }
}

}  // namespace bellpull
