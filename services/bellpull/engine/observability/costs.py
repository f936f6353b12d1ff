"""What windows of each shape usually cost one stage."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bellpull.engine.sequence import Span

# Windows of one bucket differ by a fifth, and memory speed drifts.
SLOW_FACTOR = 1.5
SPELL_WINDOWS = 4  # so many slow ones in a row are no accident
FIRST_SAMPLES = 5
FIRST_SPREAD = 1.25  # how far their median may lie above the quickest of them
# Per second spent in windows of the shape. A slowdown has to last about a minute to become usual,
# so a request that is slow from its first token does not set its own standard.
RISE = 0.005
FALL = 0.02
# Attention over fewer tokens than this costs less than the weights do.
CONTEXT_FLOOR = 1024


class Load(NamedTuple):
    """A window's shape, in the terms that its cost grows with."""

    rows: int
    draws: int
    context: int  # summed over the sequences

    @classmethod
    def of(cls, spans: Iterable[Span], draws: int) -> "Load":
        rows, context = 0, CONTEXT_FLOOR
        for span in spans:
            rows += span.rows
            context += span.start + span.rows // 2
        return cls(rows, max(draws, 1), context)

    def bucket(self) -> tuple[int, ...]:
        """Steps of a quarter of an octave."""
        return tuple(int(4 * math.log2(size)) for size in self)


@dataclass
class _Usual:
    load: Load
    cost_s: float
    cap_s: float
    samples: list[float] = field(default_factory=list)


class CostModel:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], _Usual] = {}
        self._warm_up: dict[int, float] = {}  # by rows
        self._slowness = deque([1.0], SPELL_WINDOWS)  # of the last windows; 1 if in order

    def learn_warm_up(self, rows: int, cost_s: float) -> None:
        """Of windows with no context and a draw from every row, in order of size."""
        self._warm_up[rows] = min(cost_s, self._warm_up.get(rows, math.inf))

    def usual_s(self, load: Load) -> float:
        if known := self._known.get(load.bucket()):
            return known.cost_s
        return self._bound_s(load)

    def _bound_s(self, load: Load) -> float:
        """k times the work never costs over k times as much, and cost is convex in rows."""
        bounds = [
            k.cost_s
            * max(1, load[0] / k.load[0], load[1] / k.load[1])
            * max(1, load[2] / k.load[2])
            for k in self._known.values()
        ]
        if self._warm_up:
            rows, costs = list(self._warm_up), list(self._warm_up.values())
            no_context_s = float(np.interp(load.rows, rows, costs)) * max(1, load.rows / rows[-1])
            bounds.append(no_context_s * load.context / CONTEXT_FLOOR)
        return min(bounds, default=math.inf)

    def judge(self, load: Load, cost_s: float) -> float:
        """Learns from a window, and returns what it should have cost."""
        bucket = load.bucket()
        if (known := self._known.get(bucket)) is None:
            # A context grows into new buckets, and a stall must not set their standards.
            expected_s = min(self._bound_s(load), cost_s / min(self._slowness))
            is_slow = cost_s > SLOW_FACTOR * expected_s
            known = _Usual(load, expected_s, expected_s if is_slow else math.inf)
            self._known[bucket] = known
        usual_s = known.cost_s
        self._slowness.append(cost_s / usual_s if cost_s > SLOW_FACTOR * usual_s else 1.0)
        if len(known.samples) < FIRST_SAMPLES:
            known.samples.append(cost_s)
            known.cap_s = min(known.cap_s, FIRST_SPREAD * cost_s)
            known.cost_s = min(statistics.median_low(known.samples), known.cap_s)
        elif cost_s > usual_s:
            known.cost_s = min(cost_s, usual_s * (1 + RISE * cost_s))
        else:
            known.cost_s = max(cost_s, usual_s * (1 - FALL * cost_s))
        return usual_s
