"""Carries the scheduler's plans into the core, and the results back onto the event loop."""

import asyncio
import math
import select
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from bellpull import _core
from bellpull.engine.pages import pages_for
from bellpull.engine.sequence import Draw, Drawn, Plan, Sequence
from bellpull_schemas.messages import Logprob, Lookups

# Strict JSON has no infinities.
LOWEST_LOGPROB = -9999.0
WARM_UP_ROWS = (1, 1, 8, 32)
WARM_UP_S = 1.0  # a large model makes do with the first of them


class Fetch(NamedTuple):
    """Experts that a stage asked its loader for at one time."""

    experts: int
    rung: float
    answered: float
    finished: float


class Passage(NamedTuple):
    """A window at one stage, in seconds of the monotonic clock (see Stamps in the core)."""

    rung: float
    free: float
    answered: float
    received: float
    finished: float
    cpu: float
    fetches: tuple[Fetch, ...] = ()


WarmUp = list[tuple[int, list[Passage]]]  # rows, and their passages


class Outcome(NamedTuple):
    plan: Plan
    results: list[Drawn]
    passages: list[Passage]
    collected: float
    error: str = ""
    lookups: tuple[Lookups, ...] = ()  # by span, for a model with experts
    demands: bytes = b""


class Runner(Protocol):
    """Runs windows, and hands them back in the order of their submission."""

    def start(self, on_finished: Callable[[list[Outcome]], None]) -> None: ...
    def submit(self, plan: Plan) -> None: ...
    def now(self) -> float:
        """The clock of the passages."""

    def close(self) -> None: ...


def _passage(s: _core.Stamps) -> Passage:
    fetches = (
        Fetch(f.experts, f.rung / 1e9, f.answered / 1e9, f.finished / 1e9) for f in s.fetches
    )
    rung, free, answered, received = s.rung / 1e9, s.free / 1e9, s.answered / 1e9, s.received / 1e9
    return Passage(rung, free, answered, received, s.finished / 1e9, s.cpu / 1e9, tuple(fetches))


def passages_of(window: _core.Window) -> list[Passage]:
    return [_passage(stamps) for stamps in window.stamps]


def _finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB) if math.isfinite(logprob) else LOWEST_LOGPROB


def _core_sampling(sequence: Sequence) -> _core.Sampling:
    s = sequence.sampling
    sampling = _core.Sampling(
        *(s.seed, sequence.choice, s.temperature, s.top_k, s.top_p, s.min_p),
        *(s.typical_p, s.top_n_sigma, s.xtc_probability, s.xtc_threshold),
        *(s.repeat_penalty, s.frequency_penalty, s.presence_penalty, s.logit_bias),
        logprobs=-1 if s.logprobs is None else s.logprobs,
    )
    if s.order is not None:
        sampling.order = [_core.SamplerName[name] for name in dict.fromkeys(s.order)]
    if s.dry_multiplier:
        sampling.set_dry(s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_breakers)
    return sampling


def _add_draw(window: _core.Window, draw: Draw) -> None:
    sequence, s = draw.sequence, draw.sequence.sampling
    tokens = sequence.tokens
    given, recent, generated, context = -1, [], [], []
    if draw.is_scored:
        given = tokens[draw.position]
    else:
        if s.repeat_penalty != 1 and s.repeat_last_n:
            recent = tokens[-s.repeat_last_n :]
        if s.frequency_penalty or s.presence_penalty:
            generated = tokens[sequence.prompt_length :]
        if s.dry_multiplier and s.dry_last_n:
            context = tokens[-s.dry_last_n :]
    sampling = _core_sampling(sequence)
    window.add_draw(draw.row, draw.position, sampling, given, recent, generated, context)


def _drawn(window: _core.Window, index: int, draw: Draw) -> Drawn:
    logprob = None
    if draw.sequence.sampling.logprobs is not None:
        top = [(token, _finite(value)) for token, value in window.top(index)]
        logprob = Logprob(_finite(window.logprob(index)), top)
    return Drawn(window.token(index), logprob)


def warm_up(pipeline: _core.Pipeline, vocabulary: int) -> WarmUp:
    """Times a few windows, so that even the first request has a standard to be held to."""
    timed: WarmUp = []
    deadline = time.monotonic() + WARM_UP_S
    for rows in WARM_UP_ROWS:
        window = _core.Window()
        # Different tokens, or all rows would choose the same experts.
        window.add_span([row * vocabulary // rows for row in range(rows)], 0, [0] * pages_for(rows))
        for row in range(rows):
            window.add_draw(row, row + 1, _core.Sampling())
        pipeline.submit(window)
        select.select([pipeline.fd], [], [])
        timed += [(rows, passages_of(finished)) for finished in pipeline.collect()]
        if time.monotonic() > deadline:
            break
    return timed


class CoreRunner:
    def __init__(self, pipeline: _core.Pipeline) -> None:
        self._pipeline = pipeline
        self._plans: deque[Plan] = deque()

    def start(self, on_finished: Callable[[list[Outcome]], None]) -> None:
        asyncio.get_running_loop().add_reader(self._pipeline.fd, self._collect, on_finished)

    def now(self) -> float:
        return time.monotonic()

    def submit(self, plan: Plan) -> None:
        window = _core.Window()
        window.page_copies = plan.page_copies
        for sequence, start, rows, _ in plan.spans:
            window.add_span(sequence.tokens[start : start + rows], start, sequence.pages)
        for draw in plan.draws:
            _add_draw(window, draw)
        self._plans.append(plan)
        self._pipeline.submit(window)

    def _collect(self, on_finished: Callable[[list[Outcome]], None]) -> None:
        windows = self._pipeline.collect()
        now = self.now()
        outcomes = []
        for window in windows:
            plan = self._plans.popleft()
            results = [_drawn(window, index, draw) for index, draw in enumerate(plan.draws)]
            spans = range(len(plan.spans) if (demands := window.demands) else 0)
            lookups = tuple(Lookups(*window.lookups(span)) for span in spans)
            outcomes.append(
                Outcome(plan, results, passages_of(window), now, window.error, lookups, demands)
            )
        on_finished(outcomes)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipeline.fd)
        self._pipeline.close()
