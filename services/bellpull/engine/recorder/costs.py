"""What windows of each shape usually cost one stage."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bellpull.engine.sequence import Span

FIRST_SAMPLES = 5
FIRST_SPREAD = 1.25  # how far their median may lie above the quickest of them
# Per second spent in windows of the shape. A slowdown has to last about a minute to become usual,
# so a request that is slow from its first token does not set its own standard.
RISE = 0.005
FALL = 0.02
# Attention over fewer tokens than this costs little beside the weights.
CONTEXT_FLOOR = 1024


class Load(NamedTuple):
    """A window's shape, in the terms that its cost grows with."""

    rows: int
    draws: int
    context: int  # summed over the rows

    @classmethod
    def of(cls, spans: Iterable[Span], draws: int) -> "Load":
        rows, context = 0, CONTEXT_FLOOR
        for span in spans:
            rows += span.rows
            context += span.rows * (span.start + span.rows // 2)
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

    def usual_s(self, load: Load) -> float:
        """For a new shape, an upper bound: k times the work never costs over k times as much."""
        if known := self._known.get(load.bucket()):
            return known.cost_s
        return min(
            (
                k.cost_s * max(1, load[0] / k.load[0], load[1] / k.load[1], load[2] / k.load[2])
                for k in self._known.values()
            ),
            default=math.inf,
        )

    def learn(self, load: Load, cost_s: float) -> None:
        bucket = load.bucket()
        if bucket not in self._known:
            self._known[bucket] = _Usual(load, cost_s, self.usual_s(load))
        known = self._known[bucket]
        if len(known.samples) < FIRST_SAMPLES:
            known.samples.append(cost_s)
            known.cap_s = min(known.cap_s, FIRST_SPREAD * cost_s)
            known.cost_s = min(statistics.median_low(known.samples), known.cap_s)
        elif cost_s > known.cost_s:
            known.cost_s = min(cost_s, known.cost_s * (1 + RISE * cost_s))
        else:
            known.cost_s = max(cost_s, known.cost_s * (1 - FALL * cost_s))
