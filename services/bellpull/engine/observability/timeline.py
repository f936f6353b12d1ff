"""The last windows' timings at the stages, for the monitor."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from bellpull.engine.scheduler.batch import FinishedBatch
from bellpull_schemas.reports import WindowReport

KEPT_WINDOWS = 512


class Timeline:
    def __init__(self) -> None:
        self._windows = deque[WindowReport](maxlen=KEPT_WINDOWS)  # with times of the clock

    def add(self, finished: FinishedBatch) -> None:
        batch = finished.batch
        rows = (batch.decode_rows + batch.draft_rows, batch.prefill_rows)
        stages = [(t.rung, t.answered, t.finished) for t in finished.result.timings]
        links = [(link.stage, link.sent, link.arrived) for link in finished.result.links]
        self._windows.append(WindowReport(batch.window.id, batch.group, *rows, stages, links))

    def recent(self, span_s: float, now: float) -> list[WindowReport]:
        """The last `span_s` up to the newest window, so an idle engine shows what it did last."""
        if not span_s or not self._windows:
            return []
        since = self._windows[-1].stages[-1][-1] - span_s
        return [
            replace(
                window,
                stages=[_ms_before(now, times) for times in window.stages],
                links=[(stage, *_ms_before(now, times)) for stage, *times in window.links],
            )
            for window in self._windows
            if window.stages[-1][-1] >= since
        ]


def _ms_before(now: float, times: Iterable[float]) -> tuple[float, ...]:
    return tuple(round((now - at) * 1e3, 2) for at in times)
