#include "model/dry.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace bellpull {
namespace {

// The length of the longest breaker that `tokens` begin with, or 0.
int breaker_length(const DryBreakers& breakers, std::span<const int> tokens) {
  size_t longest = 0;
  const std::span<const int> rest = tokens.subspan(1);
  for (const auto& head :
       std::ranges::equal_range(breakers.heads, tokens.front(), {}, &std::pair<int, int>::first)) {
    for (const std::vector<int>& tail : breakers.tails[head.second]) {
      if (tail.size() <= rest.size() && std::equal(tail.begin(), tail.end(), rest.begin())) {
        longest = std::max(longest, 1 + tail.size());
      }
    }
  }
  return static_cast<int>(longest);
}

int tokens_since_breaker(const DryBreakers& breakers, std::span<const int> context) {
  const auto size = static_cast<int>(context.size());
  for (int tail = 1; tail <= size; ++tail) {
    if (const int length = breaker_length(breakers, context.last(tail))) return tail - length;
  }
  return size;
}

// Entry k is how many of the last tokens also stand k places earlier: the Z function, backwards.
std::vector<int> repetitions(std::span<const int> context) {
  const auto size = static_cast<int>(context.size());
  const auto back = context.rbegin();
  std::vector<int> lengths(size);
  int start = 0;  // the match that reaches furthest is [start, end)
  int end = 0;
  for (int shift = 1; shift < size; ++shift) {
    int length = shift < end ? std::min(lengths[shift - start], end - shift) : 0;
    while (shift + length < size && back[length] == back[shift + length]) ++length;
    lengths[shift] = length;
    if (shift + length > end) {
      start = shift;
      end = shift + length;
    }
  }
  return lengths;
}

}  // namespace

std::vector<Adjustment> dry_penalties(const Sampling& s, std::span<const int> context) {
  if (context.empty()) return {};
  const DryBreakers& breakers = *s.dry_breakers;
  const int most = tokens_since_breaker(breakers, context);
  if (most < s.dry_allowed_length) return {};
  const std::vector<int> lengths = repetitions(context);
  std::map<int, int> longest;  // by the token that followed
  for (size_t shift = 1; shift < context.size(); ++shift) {
    if (lengths[shift] < s.dry_allowed_length) continue;
    int& known = longest[context[context.size() - shift]];
    known = std::max(known, std::min(lengths[shift], most));
  }
  std::vector<Adjustment> adjustments;
  for (const auto& [token, length] : longest) {
    if (breaker_length(breakers, {&token, 1}) > 0) continue;
    const double penalty =
        s.dry_multiplier * std::pow(double{s.dry_base}, length - s.dry_allowed_length);
    adjustments.push_back(
        {token, 1, -static_cast<float>(std::min<double>(penalty, kLargestLogit))});
  }
  return adjustments;
}

}  // namespace bellpull
