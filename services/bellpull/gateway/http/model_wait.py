"""Finds a request's model, and waits while it loads."""

import asyncio

from opentelemetry.context import Context
from starlette.requests import Request

from bellpull.gateway.errors import ApiError, unavailable
from bellpull.gateway.http.exchange import when_client_leaves
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Cause
from bellpull_schemas.messages import Task


async def _wait(gateway: Gateway, request: Request, name: str | None, task: Task | None) -> None:
    ctx, now, left = request_context(), asyncio.get_running_loop().time, list[ApiError]()
    # Only a request for an engine has a trace, and with it stalls.
    span = ctx.trace and gateway.tracer.start_span("model_load", ctx.trace)
    stalls = gateway.failover.stall_detector(ctx.id, ctx.trace or Context(), ctx.client.tenant)
    watcher = asyncio.create_task(when_client_leaves(request.receive, left.append))
    began = accounted = now()
    try:
        while (model := gateway.catalog.awaited(name, task)) is not None:
            if left or gateway.is_closing:
                raise left.pop() if left else unavailable("this gateway is shutting down; retry")
            gateway.demand.ask_for(model)
            await gateway.catalog.changed()
            lost_s, accounted = now() - accounted, now()
            if span:
                span.set_attribute(names.MODEL, model)
                stalls.add(lost_s, {(Cause.MODEL_LOAD, None): lost_s})
    finally:
        watcher.cancel()
        stalls.close()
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
