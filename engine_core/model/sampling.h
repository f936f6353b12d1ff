#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace bellpull {

struct Sampling {
  uint64_t seed = 0;
  int choice = 0;
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::vector<std::pair<int, float>> logit_bias;
  int logprobs = -1;  // how many alternatives to report; -1 for no log-probabilities at all
};

// One token to take from a row's logits. Several draws may share a row.
struct Draw {
  int row = 0;
  int position = 0;  // of the token being drawn
  Sampling sampling;
  int given = -1;              // score this token instead of sampling one
  std::vector<int> recent;     // for the repeat penalty
  std::vector<int> generated;  // for the frequency and presence penalties

  int token = 0;
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
  std::vector<float> logits;  // only with Window::keep_logits
};

}  // namespace bellpull
