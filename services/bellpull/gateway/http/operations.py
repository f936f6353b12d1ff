"""The routes for operators."""

import time
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from bellpull.gateway.errors import unavailable
from bellpull.gateway.http.pages.state import slot_for
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.limits.ledger import COUNTS
from bellpull.gateway.observability.metrics import host_families, llama_families
from bellpull.gateway.service import Gateway
from bellpull.telemetry.metrics import exposition, families


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    started = str(int(time.time()))  # when the gateway's counters began

    @router.get("/health")
    @router.get("/v1/health")
    async def health() -> dict[str, str]:
        if problem := gateway.problem():
            raise unavailable(problem)
        return {"status": "ok"}

    @router.get("/slots")
    async def slots() -> list[dict[str, Any]]:
        reports = await gateway.reports.gather(gateway.fleet.engines)
        contexts = {name: status.longest for name, status in gateway.fleet.engines.items()}
        return [
            {
                "engine": report.engine,
                "model": report.model,
                "n_ctx": contexts.get(report.engine),
                **slot_for(request_context().client, slot),
                "is_processing": slot.state != "idle",
            }
            for report in reports
            for slot in report.slots
        ]

    @router.get("/metrics")
    async def metrics() -> Response:
        reports = await gateway.reports.gather(gateway.fleet.engines)
        own = families(gateway.metrics.registry, {"gateway": gateway.id})
        own += families(gateway.metrics.llama_registry, {})
        own += host_families(gateway.fleet.hosts.values())
        own += gateway.ledger.metrics(request_context().client)
        text = exposition([*own, *(f for r in reports for f in (*r.metrics, *llama_families(r)))])
        return Response(text, 200, {"Process-Start-Time-Unix": started}, CONTENT_TYPE_LATEST)

    @router.get("/experts")
    async def experts() -> dict[str, Any]:
        reports = await gateway.reports.gather(gateway.fleet.engines, with_experts=True)
        return {
            "experts": [
                {"engine": r.engine, "model": r.model, **msgspec.to_builtins(r.experts)}
                for r in reports
                if r.experts
            ]
        }

    @router.get("/usage")
    async def usage() -> dict[str, Any]:
        return {
            "usage": [
                {"key": used.name, **{count: getattr(used, count) for count in COUNTS}}
                for used in gateway.ledger.of_fleet(request_context().client)
            ]
        }
