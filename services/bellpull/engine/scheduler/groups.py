"""How many windows should be in flight, where they spend time on links between the stages.

With a group for each stage, a stage idles while a window is on a link. More groups fill that gap,
but each one reads all the weights again, so it depends on the load whether they pay.
"""

from collections import deque
from statistics import median

import numpy as np

from bellpull.engine.executor.base import WarmUp
from bellpull.engine.scheduler.batch import Batch
from bellpull_schemas.window import WindowResult

MOST_GROUPS_PER_STAGE = 4
LEAST_GAIN = 1.08  # for which groups are added; the estimates err by some 5%
REMEMBERED_WINDOWS = 15
NEGLIGIBLE_LINK_SHARE = 0.05  # of a stage's time for a chunk


class GroupChooser:
    def __init__(self, warm_up: WarmUp) -> None:
        quickest: dict[int, list[float]] = {}  # by rows, then by stage
        for rows, timings in warm_up:
            costs = [max(1e-6, min(t.cpu, t.finished - t.received)) for t in timings]
            quickest[rows] = list(map(min, costs, quickest.get(rows, costs)))
        self._rows = sorted(quickest)
        self._warm_up_s = list(zip(*(quickest[rows] for rows in self._rows), strict=True))
        self._stages = len(self._warm_up_s)
        self.chunks_in_flight = self._stages  # so many keep every stage busy with one prompt
        # Of recent decode windows: the time outside the stages, and each one's against its warm-up.
        self._between_s = deque[float](maxlen=REMEMBERED_WINDOWS)
        self._slowness = [deque[float](maxlen=REMEMBERED_WINDOWS) for _ in self._warm_up_s]

    def learn(self, batch: Batch, result: WindowResult, collected: float) -> None:
        taken_s = [t.finished - t.received for t in result.timings]
        queued_s = sum(max(0.0, t.free - t.rung) for t in result.timings)
        between_s = max(0.0, collected - result.submitted - sum(taken_s) - queued_s)
        if batch.prefill_rows:
            more = int(between_s / max(*taken_s, 1e-6) + 1 - NEGLIGIBLE_LINK_SHARE)
            self.chunks_in_flight = self._stages + min(more, self._stages)
            return
        self._between_s.append(between_s)
        for stage, slowness in enumerate(self._slowness):
            slowness.append(taken_s[stage] / self._at_warm_up_s(stage, batch.rows))

    def choose(self, groups: int, sequences: int, slots: int) -> int:
        """For so many decoding sequences, of an engine that has `groups` now."""
        if not sequences or len(self._between_s) < REMEMBERED_WINDOWS // 3:
            return groups
        counts = range(
            min(self._stages, slots), min(MOST_GROUPS_PER_STAGE * self._stages, slots) + 1
        )
        token_s = {count: self._token_s(min(count, sequences), sequences) for count in counts}
        fewest = next(n for n in counts if token_s[n] <= min(token_s.values()) * LEAST_GAIN)
        # A margin either way, so that noise does not move sequences to and fro.
        return fewest if fewest > groups or token_s[fewest] <= token_s[groups] else groups

    def _token_s(self, groups: int, sequences: int) -> float:
        """A token takes one trip through the stages, or one turn of each group at the slowest."""
        costs = [
            self._at_warm_up_s(stage, sequences / groups) * median(slowness)
            for stage, slowness in enumerate(self._slowness)
        ]
        return max(sum(costs) + median(self._between_s), groups * max(costs))

    def _at_warm_up_s(self, stage: int, rows: float) -> float:
        known_s = float(np.interp(rows, self._rows, self._warm_up_s[stage]))
        return known_s * max(1, rows / self._rows[-1]) if len(self._rows) > 1 else known_s
