"""How many prompt rows a window may take while somebody waits for a next token."""

from bellpull.engine.sequence import Plan

SHARE_OF_WINDOW = 4  # never more than this fraction of its rows
FEWEST_ROWS = 8  # so that a prompt always moves
GAP_S = 0.09
GAP_STEPS = 3  # for a model whose plain steps are slow already
# Attention over so many tokens is taken to cost as much as the rest of a row. Being wrong does
# little harm, since each chunk is timed and the next lies just behind it.
EVEN_POSITION = 2048
NEW_WEIGHT = 0.5


def _row_work(position: float) -> float:
    return 1 + position / EVEN_POSITION


def _work(plan: Plan) -> float:
    return sum(span.rows * _row_work(span.start + span.rows / 2) for span in plan.spans)


class ChunkSizer:
    def __init__(self, window_tokens: int) -> None:
        self._most = max(1, window_tokens // SHARE_OF_WINDOW)
        self._step_s = 0.0  # a window with no prompt rows
        self._work_s = 0.0  # a row at position 0, in a window with a chunk

    def learn(self, plan: Plan, seconds: float) -> None:
        if not plan.prompt_rows:
            self._step_s = _average(self._step_s, seconds)
        elif plan.prompt_rows >= FEWEST_ROWS:
            self._work_s = _average(self._work_s, seconds / _work(plan))

    def rows(self, plan: Plan, position: int) -> int:
        """For a prompt that has come to `position`, beside the rows that the plan has."""
        if not self._work_s:
            return self._most
        work = max(GAP_S, GAP_STEPS * self._step_s) / self._work_s - _work(plan)
        return min(self._most, max(FEWEST_ROWS, int(work / _row_work(position))))


def _average(old: float, new: float) -> float:
    return old + NEW_WEIGHT * (new - old) if old else new
