"""What a window costs, from which follows which drafts are worth a row."""

from typing import NamedTuple

from bellpull.engine.executor.base import WarmUp

# Bounds on `row_share`. A warm-up is short, so it is trusted only this far.
LEAST_ROW_SHARE = 0.02
MOST_ROW_SHARE = 0.6
USUAL_ROW_SHARE = 0.1
MARGIN = 1.1  # a further draft must promise this many times the tokens per second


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

    def best_depth(self, chances: list[float], rows: int, making_steps: float, most: int) -> int:
        """How many drafts each: a further one must give tokens faster than the window does.

        `chances` are of those among its `rows` sequences that get drafts, and making one for all
        of them takes `making_steps`.
        """
        tokens, steps = float(rows), self.steps(rows)
        further_steps = making_steps + self.row_share * len(chances)
        for depth in range(most):
            further_tokens = sum(chance ** (depth + 1) for chance in chances)
            if further_tokens / further_steps < MARGIN * tokens / steps:
                return depth
            tokens, steps = tokens + further_tokens, steps + further_steps
        return most
