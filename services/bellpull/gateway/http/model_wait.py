"""Finds a request's model, and waits while it loads."""

import asyncio

from starlette.requests import Request

from bellpull.gateway.errors import ApiError, unavailable
from bellpull.gateway.http.exchange import when_client_leaves
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.observability.outages import Wait
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Cause
from bellpull_schemas.messages import Task

_LOADING = Wait(Cause.MODEL_LOAD, needs_slot=False)


async def _wait(gateway: Gateway, request: Request, name: str | None, task: Task | None) -> None:
    ctx, now, left = request_context(), asyncio.get_running_loop().time, list[ApiError]()
    # Only a request for an engine has a trace, and stats.
    span = ctx.trace and gateway.tracer.start_span("model_load", ctx.trace)
    if stats := gateway.tracker.open.get(ctx.id):
        stats.move_wait(None, _LOADING)
    watcher = asyncio.create_task(when_client_leaves(request.receive, left.append))
    began = now()
    try:
        while (model := gateway.catalog.awaited(name, task)) is not None:
            if left or gateway.is_closing:
                raise left.pop() if left else unavailable("this gateway is shutting down; retry")
            gateway.demand.ask_for(model)
            if span and stats:
                span.set_attribute(names.MODEL, model)
                stats.model = model
            await gateway.catalog.changed()
    finally:
        watcher.cancel()
        if stats:
            stats.move_wait(_LOADING, None)
        ctx.model_wait_s = now() - began
        gateway.metrics.model_wait.observe(ctx.model_wait_s)
        if span:
            span.end()


async def model_for(
    gateway: Gateway, request: Request, name: str | None, task: Task | None = None
) -> ServedModel:
    """Call it once the request's body is read."""
    if gateway.catalog.awaited(name, task) is not None:
        await _wait(gateway, request, name, task)
    return gateway.catalog.find(name, task)
