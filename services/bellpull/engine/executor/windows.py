"""Writes a plan as a window of the core, and reads the window's draws."""

import math
from weakref import WeakKeyDictionary

from bellpull import _core
from bellpull.engine.sequence import Draw, Drawn, Plan, Sequence
from bellpull_schemas.messages import Logprob

# Strict JSON has no infinities.
LOWEST_LOGPROB = -9999.0

_samplings: WeakKeyDictionary[Sequence, _core.Sampling] = WeakKeyDictionary()


def window_of(plan: Plan) -> _core.Window:
    window = _core.Window()
    window.page_copies = plan.page_copies
    window.sliding_copies = plan.sliding_copies
    window.state_copies = plan.state_copies
    for span in plan.spans:
        s = span.sequence
        window.add_span(span.tokens, span.start, s.pages, s.sliding_pages, s.recurrent_state)
    for first_row, rows in plan.encoded:
        window.add_encoded(first_row, rows)
    for index, draw in enumerate(plan.draws):
        _add_draw(window, draw, plan.masks.get(index))
    return window


def _core_sampling(sequence: Sequence) -> _core.Sampling:
    s = sequence.sampling
    if s.dry_multiplier:  # its breakers are large, and a sibling may have them ready
        for other, ready in _samplings.items():
            if other.sampling is s:
                return ready.for_choice(sequence.choice)
    sampling = _core.Sampling(
        *(s.seed, sequence.choice, s.temperature, s.top_k, s.top_p, s.min_p),
        *(s.typical_p, s.top_n_sigma, s.xtc_probability, s.xtc_threshold),
        *(s.repeat_penalty, s.frequency_penalty, s.presence_penalty, s.logit_bias),
        logprobs=-1 if s.logprobs is None else s.logprobs,
    )
    if s.order is not None:
        sampling.order = [_core.SamplerName[name] for name in dict.fromkeys(s.order)]
    if s.dry_multiplier:
        breakers = [(group.heads, group.tails) for group in s.dry_breakers]
        sampling.set_dry(s.dry_multiplier, s.dry_base, s.dry_allowed_length, breakers)
    return sampling


def _add_draw(window: _core.Window, draw: Draw, mask: _core.Mask | None) -> None:
    sequence, s = draw.sequence, draw.sequence.sampling
    if (sampling := _samplings.get(sequence)) is None:
        sampling = _samplings[sequence] = _core_sampling(sequence)
    if draw.is_scored:
        window.add_draw(draw.row, draw.position, sampling, sequence.tokens[draw.position])
        return
    counts = s.frequency_penalty or s.presence_penalty
    recent = _last(draw, s.repeat_last_n if s.repeat_penalty != 1 else 0)
    generated = _last(draw, draw.position - sequence.prompt_length if counts else 0)
    context = _last(draw, s.dry_last_n if s.dry_multiplier else 0)
    window.add_draw(draw.row, draw.position, sampling, -1, recent, generated, context, mask)


def _last(draw: Draw, count: int) -> list[int]:
    """The tokens just before the draw."""
    return [*draw.sequence.tokens[-count:], *draw.drafts][-count:] if count else []


def _finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB) if math.isfinite(logprob) else LOWEST_LOGPROB


def results_of(window: _core.Window, plan: Plan) -> list[Drawn]:
    results = []
    for index, draw in enumerate(plan.draws):
        logprob = None
        if draw.sequence.sampling.logprobs is not None:
            top = [(token, _finite(value)) for token, value in window.top(index)]
            logprob = Logprob.of(_finite(window.logprob(index)), top)
        results.append(Drawn(window.token(index), logprob))
    return results
