"""What operators ask for: engines' reports, and the recent stalls."""

import asyncio
from collections import Counter
from collections.abc import Collection
from itertools import count

from bellpull.bus.base import Bus
from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.context import request_context
from bellpull_schemas import subjects
from bellpull_schemas.reports import Report, ReportRequest, StallReport

REPORT_WAIT_S = 0.5
EXPERTS_WAIT_S = 20.0
KEPT_STALLS = 512


class Reports:
    def __init__(self, bus: Bus, gateway: str, turns: Budget) -> None:
        self._turns = turns
        self._bus = bus
        self._gateway = gateway
        self._ids = count()
        self._awaited: dict[int, dict[str, asyncio.Future[Report]]] = {}  # by id, then engine
        self._stalls: dict[str, StallReport] = {}
        self._kept: Counter[str] = Counter()  # by tenant

    async def gather(
        self, engines: Collection[str], with_experts: bool = False, windows_s: float = 0.0
    ) -> list[Report]:
        """An engine that does not answer in time is left out."""
        turn = await self._turns.take(request_context().client.owner)
        request = ReportRequest(self._gateway, next(self._ids), with_experts, windows_s)
        answers = self._awaited[request.id] = {e: asyncio.Future() for e in sorted(engines)}
        try:
            for engine in answers:
                self._bus.publish(subjects.engine(engine), request)
            if answers:
                wait_s = EXPERTS_WAIT_S if with_experts else REPORT_WAIT_S
                await asyncio.wait(answers.values(), timeout=wait_s)
        finally:
            del self._awaited[request.id]
            turn.release()
        return [answer.result() for answer in answers.values() if answer.done()]

    def on_report(self, report: Report) -> None:
        if (answer := self._awaited.get(report.id, {}).get(report.engine)) and not answer.done():
            answer.set_result(report)

    def on_stall(self, stall: StallReport) -> None:
        self._kept[stall.tenant] += self._stalls.pop(stall.id, None) is None
        self._stalls[stall.id] = stall
        if len(self._stalls) > KEPT_STALLS:
            # From the key with the most, so that one key's flood pushes no other's out.
            tenant = max(self._kept, key=self._kept.__getitem__)
            del self._stalls[next(s.id for s in self._stalls.values() if s.tenant == tenant)]
            self._kept[tenant] -= 1

    def stalls(self) -> list[StallReport]:
        return sorted(self._stalls.values(), key=lambda stall: -stall.started)
