"""Carries the scheduler's plans into the core, and the results back onto the event loop."""

import asyncio
import select
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from bellpull import _core
from bellpull.engine.executor.windows import results_of, window_of
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.sequence import Drawn, Plan
from bellpull.errors import SetupError
from bellpull_schemas.messages import Lookups

WARM_UP_ROWS = (1, 1, 8, 32)
WARM_UP_S = 1.0  # a large model makes do with the first of them
LONG_CONTEXT_FACTOR = 4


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
    mask_wait_s: float = 0.0  # a part of the last stage's passage


class Runner(Protocol):
    """Runs windows, and hands them back in the order of their submission."""

    def start(self, on_finished: Callable[[list[Outcome]], None]) -> None: ...
    def submit(self, plan: Plan) -> None: ...
    def now(self) -> float:
        """The clock of the passages."""

    def is_stuck(self) -> bool:
        """Whether it has windows, and has done no work on them since it was last asked."""

    def close(self) -> None: ...


def _passage(s: _core.Stamps) -> Passage:
    fetches = (
        Fetch(f.experts, f.rung / 1e9, f.answered / 1e9, f.finished / 1e9) for f in s.fetches
    )
    rung, free, answered, received = s.rung / 1e9, s.free / 1e9, s.answered / 1e9, s.received / 1e9
    return Passage(rung, free, answered, received, s.finished / 1e9, s.cpu / 1e9, tuple(fetches))


def passages_of(window: _core.Window) -> list[Passage]:
    return [_passage(stamps) for stamps in window.stamps]


def warm_up(pipeline: _core.Pipeline, vocabulary: int) -> WarmUp:
    """Times a few windows, so that even the first request has a standard to be held to."""
    timed: WarmUp = []
    deadline = time.monotonic() + WARM_UP_S
    for rows in WARM_UP_ROWS:
        window = _core.Window()
        # Different tokens, or all rows would choose the same experts.
        tokens, pages = [row * vocabulary // rows for row in range(rows)], [0] * pages_for(rows)
        window.add_span(tokens, 0, pages, sliding_pages=pages, state=0)
        for row in range(rows):
            window.add_draw(row, row + 1, _core.Sampling())
        pipeline.submit(window)
        select.select([pipeline.fd], [], [])
        for finished in pipeline.collect():
            if finished.error:
                raise SetupError(f"the model does not run: {finished.error}")
            timed.append((rows, passages_of(finished)))
        if time.monotonic() > deadline:
            break
    return timed


def slowest_row_s(timed: WarmUp) -> float:
    """Long contexts make a row dearer than it is in the warm-up."""
    rows, passages = timed[-1]
    return LONG_CONTEXT_FACTOR * (passages[-1].finished - passages[0].rung) / rows


class CoreRunner:
    def __init__(self, pipeline: _core.Pipeline, unseen_row_s: float = 0.0) -> None:
        """A GPU shows no progress inside a window, so it is given `unseen_row_s` for each row."""
        self._pipeline = pipeline
        self._unseen_row_s = unseen_row_s
        self._moved = self.now()
        self._plans: deque[Plan] = deque()

    def start(self, on_finished: Callable[[list[Outcome]], None]) -> None:
        asyncio.get_running_loop().add_reader(self._pipeline.fd, self._collect, on_finished)

    def now(self) -> float:
        return time.monotonic()

    def is_stuck(self) -> bool:
        if self._pipeline.take_progress() or not self._plans:
            self._moved = self.now()
            return False
        return self.now() - self._moved >= self._unseen_row_s * self._plans[0].rows

    def submit(self, plan: Plan) -> None:
        self._plans.append(plan)
        self._pipeline.submit(window_of(plan))

    def _collect(self, on_finished: Callable[[list[Outcome]], None]) -> None:
        windows = self._pipeline.collect()
        now = self.now()
        outcomes = []
        for window in windows:
            plan = self._plans.popleft()
            results, passages = results_of(window, plan), passages_of(window)
            spans = range(len(plan.spans) if (demands := window.demands) else 0)
            lookups = tuple(Lookups(*window.lookups(span)) for span in spans)
            waited_s = window.mask_wait_ns / 1e9
            outcomes.append(
                Outcome(plan, results, passages, now, window.error, lookups, demands, waited_s)
            )
        on_finished(outcomes)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipeline.fd)
        self._pipeline.close()
