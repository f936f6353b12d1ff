"""What a window costs, from which follows which guesses are worth a row."""

from typing import NamedTuple

from bellpull.engine.executor.local import WarmUp

# What a further row adds to a window of one. A warm-up is short, so it is trusted only this far.
LEAST_ROW_SHARE = 0.02
MOST_ROW_SHARE = 0.6
USUAL_ROW_SHARE = 0.1


class Cost(NamedTuple):
    step_s: float  # a window of one row
    row_share: float

    @classmethod
    def of(cls, warm_up: WarmUp) -> "Cost":
        seconds: dict[int, float] = {}
        for rows, passages in warm_up:
            taken_s = sum(min(p.cpu, p.finished - p.received) for p in passages)
            seconds[rows] = max(1e-6, min(taken_s, seconds.get(rows, taken_s)))
        step_s = seconds.pop(1)
        shares = [(taken_s / step_s - 1) / (rows - 1) for rows, taken_s in seconds.items()]
        share = max(shares, default=USUAL_ROW_SHARE)
        return cls(step_s, min(max(share, LEAST_ROW_SHARE), MOST_ROW_SHARE))

    def steps(self, rows: int) -> float:
        """A window's cost, in windows of one row."""
        return 1 + self.row_share * (rows - 1)
