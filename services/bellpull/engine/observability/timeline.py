"""The last windows' timings at the stages, for the monitor."""

from collections import deque

from bellpull.engine.scheduler.batch import FinishedBatch
from bellpull_schemas.messages import WindowReport
from bellpull_schemas.window import StageTiming

KEPT_WINDOWS = 512


class Timeline:
    def __init__(self) -> None:
        # Not the batches, which would keep ended sequences in memory.
        self._windows: deque[tuple[int, int, int, int, list[StageTiming]]] = deque(
            maxlen=KEPT_WINDOWS
        )

    def add(self, finished: FinishedBatch) -> None:
        batch = finished.batch
        rows = (batch.decode_rows + batch.draft_rows, batch.prefill_rows)
        self._windows.append((batch.window.id, batch.group, *rows, finished.result.timings))

    def recent(self, span_s: float, now: float) -> list[WindowReport]:
        """The `span_s` end with the newest window, so an idle engine shows what it did last."""
        if not span_s or not self._windows:
            return []

        def ago_ms(at: float) -> float:
            return round((now - at) * 1e3, 2)

        since = self._windows[-1][-1][-1].finished - span_s
        return [
            WindowReport(
                *(number, group, decode_rows, prompt_rows),
                [(ago_ms(t.rung), ago_ms(t.answered), ago_ms(t.finished)) for t in timings],
            )
            for number, group, decode_rows, prompt_rows, timings in self._windows
            if timings[-1].finished >= since
        ]
