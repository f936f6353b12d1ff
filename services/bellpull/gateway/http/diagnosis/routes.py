"""GET /requests, /stalls and /services."""

import asyncio
import contextlib
import re
import time

import msgspec
from fastapi import APIRouter, Request, Response

from bellpull.gateway.errors import bad_request, quoted
from bellpull.gateway.http.diagnosis.entries import (
    Json,
    coverage,
    heard_gateways,
    request_entry,
    service_entries,
)
from bellpull.gateway.http.diagnosis.stall_list import StallFilter, stall_list
from bellpull.gateway.limits.context import Client, request_context
from bellpull.gateway.limits.offload import offload
from bellpull.gateway.observability.request_log import KEPT_S
from bellpull.gateway.service import Gateway
from bellpull.telemetry.ids import id_in
from bellpull.telemetry.stalls import Cause
from bellpull_schemas.messages import TICK_S

MOST_LISTED_STALLS = 512
MOST_FOUND_REQUESTS = 32  # a caller's trace may have any number
MOST_PASTED_CHARACTERS = 2000
WORK_BYTES = 200  # for each request with stalls, as `offload` counts work


def _number(request: Request, name: str, most: int) -> int:
    """`most` is its default, and stands for any larger number."""
    given = request.query_params.get(name, "").strip() or str(most)
    with contextlib.suppress(ValueError):
        if int(given) >= 0:
            return min(int(given), most)
    raise bad_request(f"`{name}` is {quoted(given)}; give a whole number, 0 or more", name)


def _stall_filter(request: Request) -> StallFilter:
    names = ("cause", "engine", "model", "key")
    cause, *others = (request.query_params.get(name, "").strip() for name in names)
    if cause and cause.lower() not in list(Cause):
        raise bad_request(f"`cause` is {quoted(cause)}; give one of {', '.join(Cause)}", "cause")
    engine, model, key = others
    since = time.time() - _number(request, "seconds", KEPT_S)
    return StallFilter(cause.lower(), engine, model, key, since)


async def _look_up(gateway: Gateway, viewer: Client, name: str) -> list[Json]:
    gateway.tracker.flush()
    found = gateway.log.find(name, viewer.sees, MOST_FOUND_REQUESTS)
    is_final = found and not any(r.phase and r.gateway != gateway.id for r in found)
    if not is_final and len(heard_gateways(gateway)) > 1:
        await asyncio.sleep(2 * TICK_S)  # it may have just ended, on another gateway
        found = gateway.log.find(name, viewer.sees, MOST_FOUND_REQUESTS)
    heard = heard_gateways(gateway)
    found.sort(key=lambda request: request.arrived)
    return [request_entry(request, request.gateway in heard) for request in found]


def _jaeger(gateway: Gateway, request: Request) -> str | None:
    """--jaeger-url may be only a port, of whichever host the client has asked."""
    given = gateway.settings.jaeger_url
    if given and given.startswith(":"):
        return "http://" + re.sub(r":\d+$", "", request.headers.get("host", "localhost")) + given
    return given


def _json(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    @router.get("/requests")
    async def requests(request: Request) -> Response:
        pasted, viewer = request.query_params.get("id", ""), request_context().client
        if (name := id_in(pasted[:MOST_PASTED_CHARACTERS])) is None:
            message = (
                f"{quoted(pasted)} has no id in it; give the whole of a reply's `id` or "
                "x-request-id, such as chatcmpl- and 24 digits, or the 32 digits of its x-trace-id"
            )
            raise bad_request(message, "id")
        turn = await gateway.budgets.lookups.take(viewer.owner)
        try:
            found = await _look_up(gateway, viewer, name)
        finally:
            turn.release()
        known, jaeger = coverage(gateway, viewer, only_stalls=False), _jaeger(gateway, request)
        for entry in found:
            entry["trace_url"] = jaeger and f"{jaeger}/trace/{entry['trace_id']}"
        if not viewer.sees_all and not found:
            known["not_known"].append("other keys' requests are shown only to an admin key")
        if len(found) == MOST_FOUND_REQUESTS:
            known["not_known"].append(f"only the last {len(found)} of a trace's requests are shown")
        return _json({"id": name, "requests": found, **known})

    @router.get("/stalls")
    async def stalls(request: Request) -> Response:
        wanted, limit = _stall_filter(request), _number(request, "limit", MOST_LISTED_STALLS)
        viewer, heard = request_context().client, heard_gateways(gateway)
        gateway.tracker.flush()
        stalled, known = list(gateway.log.stalled.values()), coverage(gateway, viewer, True)

        def answer() -> Response:
            seen = [summary for summary in stalled if viewer.sees(summary.tenant)]
            return _json(stall_list(seen, wanted, limit, heard) | known)

        return await offload(WORK_BYTES * len(stalled), answer)

    @router.get("/services")
    async def services() -> Response:
        return _json({"services": service_entries(gateway, request_context().client)})
