"""What a window costs, from which follows which drafts are worth a row."""

from typing import NamedTuple

from bellpull.engine.executor.base import WarmUp

# Bounds on `row_share`. A warm-up is short, so it is trusted only this far.
LEAST_ROW_SHARE = 0.02
MOST_ROW_SHARE = 0.6
USUAL_ROW_SHARE = 0.1


class WindowCost(NamedTuple):
    step_s: float  # of a step, which here means a window of one row
    row_share: float  # the share of a step that each further row adds

    @classmethod
    def of(cls, warm_up: WarmUp) -> "WindowCost":
        seconds: dict[int, float] = {}  # the quickest, by rows
        for rows, timings in warm_up:
            taken_s = sum(min(t.cpu, t.finished - t.received) for t in timings)
            seconds[rows] = max(1e-6, min(taken_s, seconds.get(rows, taken_s)))
        step_s = seconds.pop(1)
        shares = [(taken_s / step_s - 1) / (rows - 1) for rows, taken_s in seconds.items()]
        share = max(shares, default=USUAL_ROW_SHARE)
        return cls(step_s, min(max(share, LEAST_ROW_SHARE), MOST_ROW_SHARE))

    def steps(self, rows: int) -> float:
        return 1 + self.row_share * (rows - 1)
