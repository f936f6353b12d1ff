#include "model/limits.h"

#include <algorithm>
#include <limits>
#include <set>
#include <span>

#include "model/require.h"

namespace bellpull {
namespace {

constexpr const char* kUnknownToken = "a token is outside the vocabulary";

bool all_below(std::span<const int> values, int end) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return 0 <= v && v < end; });
}

void check_copies(const std::vector<std::pair<int, int>>& copies, int size) {
  for (auto [from, to] : copies) {
    require(all_below(std::array{from, to}, size) && from != to, "a copy is outside its pool");
  }
}

}  // namespace

Limits::Limits(const ModelSpec& spec, const Pools& pools)
    : pools_(pools),
      tokens_(std::numeric_limits<int>::max()),
      logits_(spec.widths.at(spec.output)) {
  for (const AnyStep& step : spec.entry) {
    if (const auto* embed = std::get_if<step::Embed>(&step)) {
      tokens_ = std::min(tokens_, embed->table.rows);
    }
  }
  for (const KvShape& kv : spec.caches) window_ = std::max(window_, kv.window);
  for (const Steps& layer : spec.layers) {
    for (const AnyStep& step : layer) is_recurrent_ |= std::holds_alternative<step::Recur>(step);
  }
}

void Limits::check(const Span& span) const {
  const int end = (span.position + span.rows + kPageTokens - 1) / kPageTokens;
  require(span.rows > 0 && span.position >= 0 && end <= std::ssize(span.pages),
          "a span has too few pages");
  require(all_below(span.pages, pools_.pages), "a page is outside the pool");
  if (window_ == 0) return;
  require(end <= std::ssize(span.sliding_pages), "a span has too few sliding pages");
  const int first = std::max(0, span.position + 1 - window_) / kPageTokens;
  require(
      all_below(std::span(span.sliding_pages).subspan(first, end - first), pools_.sliding_pages),
      "a sliding page is outside the pool");
}

void Limits::check_draws(const Window& window) const {
  int row = 0;
  for (const Draw& draw : window.draws) {
    require(row <= draw.row && draw.row < window.rows(), "draws must follow the window's rows");
    row = draw.row;
    require(draw.is_within(logits_), kUnknownToken);
  }
}

void Limits::check(const Window& window) const {
  require(window.rows() > 0, "the window is empty");
  require(all_below(window.tokens, tokens_), kUnknownToken);
  std::set<int> states;
  for (const Span& span : window.spans) {
    check(span);
    require(!is_recurrent_ ||
                (0 <= span.state && span.state < pools_.states && states.insert(span.state).second),
            "a span needs a state of its own");
  }
  check_copies(window.page_copies, pools_.pages);
  check_copies(window.sliding_copies, pools_.sliding_pages);
  check_copies(window.state_copies, pools_.states);
  check_draws(window);
}

}  // namespace bellpull
