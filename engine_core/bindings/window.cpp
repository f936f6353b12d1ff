#include "bindings/window.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

namespace bellpull {
namespace {

constexpr float kLowestLogprob = -9999;  // strict JSON has no infinities

template <size_t kSize>
struct FieldName {
  // NOLINTNEXTLINE(*-explicit-*, *-avoid-c-arrays): so that a literal can be a template's argument
  constexpr FieldName(const char (&name)[kSize]) { std::copy_n(name, kSize, text.begin()); }
  std::array<char, kSize> text{};
};

// Each name becomes a Python string only once, since a window has thousands of fields.
template <FieldName kName>
nb::object field(nb::handle from) {
  static const nb::handle name = PyUnicode_InternFromString(kName.text.data());
  return nb::getattr(from, name);
}

// A number that does not fit becomes the nearest that does, which the window's checks then refuse.
template <class Integer = int>
Integer to_int(nb::handle from) {
  using Range = std::numeric_limits<Integer>;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(from.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow != 0) return overflow > 0 ? Range::max() : Range::min();
  return static_cast<Integer>(std::clamp<int64_t>(value, Range::min(), Range::max()));
}

template <class Convert>
auto to_list(nb::handle from, Convert convert) {
  const nb::list items(from);
  std::vector<decltype(convert(from))> all;
  all.reserve(items.size());
  for (const nb::handle item : items) all.push_back(convert(item));
  return all;
}

std::vector<int> to_ints(nb::handle from) { return to_list(from, to_int<int>); }

template <FieldName kName, class Integer = int>
Integer int_field(nb::handle from) {
  return to_int<Integer>(field<kName>(from));
}

template <FieldName kName>
float float_field(nb::handle from) {
  return static_cast<float>(nb::cast<double>(field<kName>(from)));
}

SequenceId sequence_field(nb::handle from) { return int_field<"sequence", SequenceId>(from); }
// NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the window's checks refuse those
Pool pool_field(nb::handle from) { return Pool{int_field<"pool">(from)}; }

// The last element is padded with zeros.
template <class Element>
std::vector<Element> from_bytes(const nb::bytes& bytes) {
  std::vector<Element> all((bytes.size() + sizeof(Element) - 1) / sizeof(Element));
  if (!all.empty()) std::memcpy(all.data(), bytes.data(), bytes.size());
  return all;
}

Bytes read_part(nb::handle from) {
  const nb::bytes bytes(from);
  const auto* first = static_cast<const uint8_t*>(bytes.data());
  return {first, first + bytes.size()};
}

std::shared_ptr<const DryBreakers> read_breakers(nb::handle list) {
  auto breakers = std::make_shared<DryBreakers>();
  for (const nb::handle item : list) {
    for (const int head : to_ints(field<"heads">(item))) {
      breakers->heads.emplace_back(head, static_cast<int>(breakers->tails.size()));
    }
    breakers->tails.push_back(to_list(field<"tails">(item), to_ints));
  }
  std::ranges::sort(breakers->heads);
  return breakers;
}

float finite(float logprob) {
  return std::isfinite(logprob) ? std::max(logprob, kLowestLogprob) : kLowestLogprob;
}

nb::dict drafts_of(const Window& window) {
  nb::dict drafts;
  for (const Span& span : window.spans) {
    if (!span.next_drafts.empty()) drafts[nb::int_(span.sequence)] = span.next_drafts;
  }
  return drafts;
}

double seconds(int64_t ns) { return static_cast<double>(ns) / 1e9; }

}  // namespace

std::shared_ptr<const Sampling> WindowConverter::read_sampling(nb::handle from) {
  auto s = std::make_shared<Sampling>();
  s->seed = PyLong_AsUnsignedLongLongMask(field<"seed">(from).ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  s->temperature = float_field<"temperature">(from);
  s->top_k = int_field<"top_k">(from);
  s->top_p = float_field<"top_p">(from);
  s->min_p = float_field<"min_p">(from);
  s->typical_p = float_field<"typical_p">(from);
  s->top_n_sigma = float_field<"top_n_sigma">(from);
  s->xtc_probability = float_field<"xtc_probability">(from);
  s->xtc_threshold = float_field<"xtc_threshold">(from);
  s->repeat_penalty = float_field<"repeat_penalty">(from);
  s->repeat_last_n = int_field<"repeat_last_n">(from);
  s->frequency_penalty = float_field<"frequency_penalty">(from);
  s->presence_penalty = float_field<"presence_penalty">(from);
  s->dry_multiplier = float_field<"dry_multiplier">(from);
  s->dry_base = float_field<"dry_base">(from);
  s->dry_allowed_length = int_field<"dry_allowed_length">(from);
  s->dry_last_n = int_field<"dry_last_n">(from);
  s->logit_bias = to_list(field<"logit_bias">(from), [](nb::handle pair) {
    return std::pair(to_int(pair[0]), static_cast<float>(nb::cast<double>(pair[1])));
  });
  s->min_tokens = int_field<"min_tokens">(from);
  s->stop_tokens = to_ints(field<"stop_tokens">(from));
  s->bad_words = to_list(field<"bad_words">(from), to_ints);
  if (const nb::object budget = field<"reasoning">(from); !budget.is_none()) {
    s->reasoning = {int_field<"tokens">(budget), to_ints(field<"opener">(budget)),
                    int_field<"closer">(budget), nb::cast<bool>(field<"is_open">(budget)),
                    nb::cast<bool>(field<"recurs">(budget))};
  }
  s->has_grammar = nb::len(field<"grammar">(from)) > 0;
  if (const nb::object count = field<"logprobs">(from); !count.is_none())
    s->logprobs = to_int(count);
  if (const nb::object names = field<"order">(from); !names.is_none()) {
    s->order = sampler_order(nb::cast<std::vector<std::string>>(names));
  }
  if (s->dry_multiplier != 0) {
    if (nb::object list = field<"dry_breakers">(from); !list.is(last_breakers_list_)) {
      last_breakers_ = read_breakers(list);
      last_breakers_list_ = std::move(list);
    }
    s->dry_breakers = last_breakers_;
  }
  return s;
}

NewSequence WindowConverter::read_sequence(nb::handle from, const NewSequence* before) {
  NewSequence s{int_field<"id", SequenceId>(from), to_ints(field<"tokens">(from)),
                int_field<"prompt_length">(from), nullptr, int_field<"choice">(from)};
  s.adapters = to_list(field<"adapters">(from), [](nb::handle pair) {
    return AdapterUse{to_int(pair[0]), static_cast<float>(nb::cast<double>(pair[1]))};
  });
  s.grids = to_list(field<"grids">(from), [](nb::handle g) {
    return Grid{int_field<"position">(g), int_field<"height">(g), int_field<"width">(g),
                int_field<"block">(g)};
  });
  if (const nb::object sampling = field<"sampling">(from); !sampling.is_none()) {
    s.sampling = read_sampling(sampling);
    return s;
  }
  if (before == nullptr) throw nb::type_error("a window's first new sequence needs its sampling");
  const auto shared = std::clamp<ptrdiff_t>(s.prompt_length, 0, std::ssize(before->tokens));
  s.tokens.insert(s.tokens.begin(), before->tokens.begin(), before->tokens.begin() + shared);
  s.sampling = before->sampling;
  return s;
}

WindowPtr WindowConverter::read_window(nb::handle from) {
  auto w = std::make_shared<Window>();
  w->id = int_field<"id", int64_t>(from);
  w->removed = to_list(field<"removed">(from), to_int<SequenceId>);
  for (const nb::handle added : nb::list(field<"added">(from)))
    w->added.push_back(read_sequence(added, w->added.empty() ? nullptr : &w->added.back()));
  w->edits = to_list(field<"edits">(from), [](nb::handle e) {
    return TableEdit{sequence_field(e), pool_field(e), int_field<"first">(e),
                     to_ints(field<"entries">(e))};
  });
  w->copies = to_list(field<"copies">(from), [](nb::handle c) {
    return Copy{pool_field(c), int_field<"source">(c), int_field<"target">(c)};
  });
  w->imports = to_list(field<"imports">(from), [](nb::handle i) {
    return Transfer{pool_field(i), int_field<"entry">(i), to_list(field<"parts">(i), read_part)};
  });
  w->exports = to_list(field<"exports">(from),
                       [](nb::handle e) { return Transfer{pool_field(e), int_field<"entry">(e)}; });
  w->tokens = to_ints(field<"tokens">(from));
  auto to_floats = [&](nb::handle item) {
    const nb::bytes floats(item);
    if (floats.size() % sizeof(float) != 0) w->error = "rows are not whole floats";
    return from_bytes<float>(floats);
  };
  w->embeddings = to_list(field<"embeddings">(from), [&](nb::handle e) {
    return Embeddings{int_field<"first_row">(e), to_floats(field<"floats">(e))};
  });
  w->handoffs = to_list(field<"handoffs">(from), [&](nb::handle h) -> std::shared_ptr<Handoff> {
    return std::make_shared<HostHandoff>(to_floats(h));
  });
  w->spans = to_list(field<"spans">(from), [](nb::handle s) {
    return Span{sequence_field(s),      int_field<"position">(s),
                int_field<"rows">(s),   int_field<"second_text">(s),
                int_field<"drafts">(s), int_field<"wanted_drafts">(s)};
  });
  w->outputs = to_list(field<"outputs">(from), [](nb::handle o) {
    return Output{sequence_field(o), int_field<"row">(o), int_field<"position">(o),
                  int_field<"scored">(o)};
  });
  w->keep_logits = nb::cast<bool>(field<"keep_logits">(from));
  return w;
}

Masks WindowConverter::read_masks(nb::handle from) {
  return {sequence_field(from), int_field<"position">(from),
          to_list(field<"bits">(from), [](nb::handle item) {
            const nb::bytes bits(item);
            return Mask{from_bytes<uint32_t>(bits), bits.size() * 8};
          })};
}

nb::object WindowConverter::write_logprob(const Output& output) const {
  auto top = output.top;  // its pairs lie in memory as Logprob.alternatives packs them
  for (auto& [token, logprob] : top) logprob = finite(logprob);
  return field<"Logprob">(messages_)(finite(output.logprob), to_bytes(top));
}

nb::object WindowConverter::write_timing(const StageTiming& t) const {
  nb::list fetches;
  for (const ExpertFetch& f : t.fetches) {
    fetches.append(field<"ExpertFetch">(contract_)(f.experts, seconds(f.rung), seconds(f.answered),
                                                   seconds(f.finished)));
  }
  return field<"StageTiming">(contract_)(seconds(t.rung), seconds(t.free), seconds(t.answered),
                                         seconds(t.received), seconds(t.finished), seconds(t.cpu),
                                         nb::tuple(fetches));
}

nb::object WindowConverter::write_result(const Window& window) const {
  const std::vector<int> tokens = window.output_tokens();
  nb::dict logprobs;
  nb::list vectors;
  for (size_t index = 0; index < tokens.size() && window.error.empty(); ++index) {
    const Output& output = window.outputs[index];
    if (!output.sampler.settings) break;  // nothing was sampled, or not in this process
    if (output.sampler.settings->logprobs >= 0 && tokens[index] != kNoToken) {
      logprobs[nb::int_(index)] = write_logprob(output);
    }
    if (window.keep_logits) vectors.append(to_bytes(output.logits));
  }
  if (!window.returned_rows.empty()) vectors.append(to_bytes(window.returned_rows));
  nb::list timings;
  for (const StageTiming& timing : window.timings) timings.append(write_timing(timing));
  nb::list lookups;
  for (size_t index = 0; index < window.spans.size() && !window.expert_demand.empty(); ++index) {
    const auto [hits, misses, loaded_bytes] = window.spans[index].lookups;
    lookups.append(field<"Lookups">(messages_)(hits, misses, loaded_bytes));
  }
  nb::list handoffs;
  nb::list exported;
  nb::object error = nb::none();
  if (window.error.empty()) {
    for (const auto& handoff : window.handoffs) handoffs.append(to_bytes(handoff->floats()));
    for (const Transfer& transfer : window.exports) {
      nb::list parts;
      for (const Bytes& part : transfer.parts) parts.append(to_bytes(part));
      exported.append(parts);
    }
  } else {
    // The text may quote a path, which need not be UTF-8.
    const nb::bytes text(window.error.data(), window.error.size());
    error = field<"Failure">(messages_)("window_failed", text.attr("decode")("utf-8", "replace"));
  }
  return field<"WindowResult">(contract_)(window.id, tokens, logprobs, vectors, timings, nb::list(),
                                          handoffs, exported, seconds(window.mask_wait_ns), lookups,
                                          to_bytes(window.expert_demand), error, drafts_of(window));
}

}  // namespace bellpull
