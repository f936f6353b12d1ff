"""What operators ask for: engines' reports, and the recent stalls."""

import asyncio
import contextlib
from collections.abc import Collection
from itertools import count

from bellpull.bus.base import Bus
from bellpull_schemas import subjects
from bellpull_schemas.messages import Report, ReportRequest, Stall

REPORT_WAIT_S = 0.5
EXPERTS_WAIT_S = 20.0
KEPT_STALLS = 512


class Reports:
    def __init__(self, bus: Bus, gateway: str) -> None:
        self._bus = bus
        self._gateway = gateway
        self._ids = count()
        self._awaited: dict[int, asyncio.Queue[Report]] = {}
        self._stalls: dict[str, Stall] = {}

    async def gather(
        self, engines: Collection[str], with_experts: bool = False, windows_s: float = 0.0
    ) -> list[Report]:
        """Engines answer between windows, without waiting for one. A silent one is left out."""
        request = ReportRequest(self._gateway, next(self._ids), with_experts, windows_s)
        answers = self._awaited[request.id] = asyncio.Queue()
        missing = set(engines)
        for engine in missing:
            self._bus.publish(subjects.engine(engine), request)
        reports = {}
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(EXPERTS_WAIT_S if with_experts else REPORT_WAIT_S):
                    while missing:
                        report = await answers.get()
                        reports[report.engine] = report
                        missing.discard(report.engine)
        finally:
            del self._awaited[request.id]
        return [reports[engine] for engine in sorted(reports)]

    def on_report(self, report: Report) -> None:
        if answers := self._awaited.get(report.id):
            answers.put_nowait(report)

    def on_stall(self, stall: Stall) -> None:
        self._stalls.pop(stall.id, None)
        self._stalls[stall.id] = stall
        if len(self._stalls) > KEPT_STALLS:
            del self._stalls[next(iter(self._stalls))]

    def stalls(self) -> list[Stall]:
        return sorted(self._stalls.values(), key=lambda stall: -stall.started)
