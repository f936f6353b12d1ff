"""What windows of each size usually cost one stage: the standard for a bucket of sizes."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bellpull_schemas.window import Span

# A window is slow from this many times the usual cost. Sizes within one bucket differ by a
# fifth, and the speed of memory drifts.
SLOW_FACTOR = 1.5
STREAK_WINDOWS = 4  # so many slow ones in a row are no accident
FIRST_SAMPLES = 5  # their median is a bucket's first standard
FIRST_SPREAD = 1.25  # how far that median may lie above the quickest of them
# How fast a standard moves, per second spent in windows of its size. A slowdown must last about a
# minute to become usual, so a request that is slow from the start does not set its own standard.
RISE = 0.005
FALL = 0.02
# Attention over fewer tokens than this costs less than the weights do.
CONTEXT_FLOOR = 1024


class WindowSize(NamedTuple):
    """The three counts that a window's cost grows with."""

    rows: int
    outputs: int
    context: int  # summed over the sequences

    @classmethod
    def of(cls, spans: Iterable[Span], outputs: int) -> "WindowSize":
        rows, context = 0, CONTEXT_FLOOR
        for span in spans:
            rows += span.rows
            context += span.position + span.rows // 2
        return cls(rows, max(outputs, 1), context)

    def bucket(self) -> tuple[int, ...]:
        """Sizes within a quarter of an octave of each other share a bucket."""
        return tuple(int(4 * math.log2(count)) for count in self)


@dataclass
class _Standard:
    """What the windows of one bucket usually cost."""

    size: WindowSize
    cost_s: float
    cap_s: float  # on `cost_s`, while the first samples come in
    samples: list[float] = field(default_factory=list)


class CostModel:
    def __init__(self, warm_up: Iterable[tuple[int, float]]) -> None:
        """Rows and seconds of windows with no context and an output for each row, by size."""
        self._known: dict[tuple[int, ...], _Standard] = {}
        self._slowness = deque([1.0], STREAK_WINDOWS)  # of the last windows; 1 for a usual one
        self._warm_up: dict[int, float] = {}  # the quickest, by rows
        for rows, cost_s in warm_up:
            self._warm_up[rows] = min(cost_s, self._warm_up.get(rows, math.inf))

    def usual_s(self, size: WindowSize) -> float:
        if known := self._known.get(size.bucket()):
            return known.cost_s
        return self._bound_s(size)

    def _bound_s(self, size: WindowSize) -> float:
        """An upper bound: k times the work never costs over k times as much."""
        bounds = [
            k.cost_s
            * max(1, size[0] / k.size[0], size[1] / k.size[1])
            * max(1, size[2] / k.size[2])
            for k in self._known.values()
        ]
        if self._warm_up:
            rows, costs = list(self._warm_up), list(self._warm_up.values())
            no_context_s = float(np.interp(size.rows, rows, costs)) * max(1, size.rows / rows[-1])
            bounds.append(no_context_s * size.context / CONTEXT_FLOOR)
        return min(bounds, default=math.inf)

    def judge(self, size: WindowSize, cost_s: float) -> float:
        """Learns from a window, and returns what it should have cost."""
        bucket = size.bucket()
        if (known := self._known.get(bucket)) is None:
            # A context grows into new buckets, and a stall must not set their standards.
            expected_s = min(self._bound_s(size), cost_s / min(self._slowness))
            is_slow = cost_s > SLOW_FACTOR * expected_s
            known = _Standard(size, expected_s, expected_s if is_slow else math.inf)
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
