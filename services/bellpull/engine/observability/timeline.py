"""The last windows' passages through the stages, for the monitor."""

from collections import deque

from bellpull.engine.executor.local import Outcome, Passage
from bellpull_schemas.messages import WindowReport

KEPT_WINDOWS = 512


class Timeline:
    def __init__(self) -> None:
        # Not the outcomes, whose plans would keep ended sequences in memory.
        self._windows: deque[tuple[int, int, int, int, list[Passage]]] = deque(maxlen=KEPT_WINDOWS)

    def window(self, outcome: Outcome) -> None:
        plan = outcome.plan
        rows = (plan.decode_rows + plan.draft_rows, plan.prompt_rows)
        self._windows.append((plan.id, plan.group, *rows, outcome.passages))

    def recent(self, span_s: float, now: float) -> list[WindowReport]:
        """The span ends with the newest window, so an idle engine shows what it did last."""
        if not span_s or not self._windows:
            return []

        def ago_ms(at: float) -> float:
            return round((now - at) * 1e3, 2)

        since = self._windows[-1][-1][-1].finished - span_s
        return [
            WindowReport(
                *(number, group, decode_rows, prompt_rows),
                [(ago_ms(p.rung), ago_ms(p.answered), ago_ms(p.finished)) for p in passages],
            )
            for number, group, decode_rows, prompt_rows, passages in self._windows
            if passages[-1].finished >= since
        ]
