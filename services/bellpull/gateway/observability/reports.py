"""Asks the engines for their reports."""

import asyncio
from collections.abc import Collection
from itertools import count

from bellpull.bus.base import Bus
from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.context import request_context
from bellpull_schemas import subjects
from bellpull_schemas.reports import Report, ReportRequest

REPORT_WAIT_S = 0.5
EXPERTS_WAIT_S = 20.0


class Reports:
    def __init__(self, bus: Bus, gateway: str, turns: Budget) -> None:
        self._turns = turns
        self._bus = bus
        self._gateway = gateway
        self._ids = count()
        self._awaited: dict[int, dict[str, asyncio.Future[Report]]] = {}  # by id, then engine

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
