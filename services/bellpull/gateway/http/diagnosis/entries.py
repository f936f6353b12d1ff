"""Requests, stalls and services as the routes give them."""

import asyncio
import time
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from bellpull.gateway.limits.context import Client
from bellpull.gateway.observability.advice import ADVICE
from bellpull.gateway.observability.services import WORKING, Absence, Service
from bellpull.gateway.service import Gateway
from bellpull.telemetry.stalls import MOST_STALLS
from bellpull_schemas.losses import Loss
from bellpull_schemas.presence import ServiceKind
from bellpull_schemas.request_log import Phase, RequestStall, RequestSummary

Json = dict[str, Any]

_KINDS, _PHASES = get_args(ServiceKind), get_args(Phase)
_UNHEARD_ALLOCATOR: Json = {
    **dict.fromkeys(("model", "since", "problem", "last_absence")),
    "id": "allocator",
    "kind": "allocator",
    "state": "unknown",
    "detail": "this gateway hears none",
    "replaced": False,
}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _loop_timestamp(at: float) -> str:
    return timestamp(time.time() - (asyncio.get_running_loop().time() - at))


def _grown(losses: list[Loss], growing: Loss, more_ms: float) -> list[Loss]:
    def is_growing(loss: Loss) -> bool:
        return (loss.cause, loss.service) == (growing.cause, growing.service)

    lost_ms = round(more_ms + sum(loss.lost_ms for loss in losses if is_growing(loss)), 1)
    grown = [replace(growing, lost_ms=lost_ms), *(loss for loss in losses if not is_growing(loss))]
    return sorted(grown, key=lambda loss: -loss.lost_ms)


def as_of_now(request: RequestSummary, is_heard: bool) -> RequestSummary:
    """With its wait among its stalls. If its gateway is heard, the times run on until now."""
    if request.phase is None:
        return request
    more_ms = max(0.0, time.time() - request.as_of) * 1e3 * is_heard
    phase_ms = round(request.phase_ms[request.phase] + more_ms, 1)
    request = replace(request, phase_ms=request.phase_ms | {request.phase: phase_ms})
    if wait := request.wait:
        stall = wait.so_far.stall
        losses = _grown(stall.losses, wait.growing, more_ms)
        stall = replace(stall, duration_ms=round(stall.duration_ms + more_ms, 1), losses=losses)
        request.stalls = [*request.stalls, replace(wait.so_far, stall=stall)]
        request.losses = _grown(request.losses, wait.growing, more_ms)
    return request


def stall_entry(request: RequestSummary, seen: RequestStall, is_heard: bool) -> Json:
    """`is_heard` is about its gateway, without which nobody knows whether it goes on."""
    stall, main = seen.stall, seen.stall.losses[0]
    return {
        "started": timestamp(stall.started),
        "duration_ms": stall.duration_ms,
        "lost_ms": round(stall.lost_ms, 1),
        "ongoing": stall.is_ongoing and is_heard,
        "cause": main.cause,
        "stage": main.stage,
        "advice": ADVICE.get(main.cause, ""),
        "losses": msgspec.to_builtins(stall.losses),
        "source": seen.source,
        "engine": seen.engine or None,
        "model": request.model,
        "key": request.key,
        "request": request.id,
        "trace_id": request.trace_id,
    }


def _not_known(request: RequestSummary, is_heard: bool) -> list[str]:
    said = [
        f"{engine} has not accounted for the last of its time there, so more may have been lost"
        for engine in request.unaccounted_engines
    ]
    if len(request.stalls) >= MOST_STALLS:
        said.append(f"only its {MOST_STALLS} largest stalls are kept; its lost time counts all")
    if request.phase and not is_heard:
        said.append(f"{request.gateway} fell silent during this request, so its end is not known")
    return said


def request_entry(request: RequestSummary, is_heard: bool) -> Json:
    request = as_of_now(request, is_heard)
    phase_ms = dict.fromkeys(_PHASES, 0.0) | request.phase_ms
    state = "ended" if request.phase is None else "in_progress" if is_heard else "unknown"
    stalls = sorted(request.stalls, key=lambda seen: seen.stall.started)
    counts = ("prompt_tokens", "cached_tokens", "generated_tokens")
    return {
        "request": request.id,
        "trace_id": request.trace_id,
        "arrived": timestamp(request.arrived),
        "as_of": timestamp(request.as_of),
        "state": state,
        "phase": request.phase,
        "status": request.status,
        "error": request.error or None,
        "route": request.route,
        "key": request.key,
        "model": request.model or None,
        "gateway": request.gateway,
        **{count: None if request.phase else getattr(request, count) for count in counts},
        "duration_ms": round(sum(phase_ms.values()), 1),
        "phase_ms": phase_ms,
        "attempts": [
            msgspec.structs.asdict(attempt) | {"started": timestamp(attempt.started)}
            for attempt in sorted(request.attempts, key=lambda a: (a.sequence, a.number))
        ],
        "attempt_count": request.attempt_count,
        "losses": [
            msgspec.to_builtins(loss) | {"advice": ADVICE.get(loss.cause, "")}
            for loss in request.losses
        ],
        "stalls": [stall_entry(request, seen, is_heard) for seen in stalls],
        "not_known": _not_known(request, is_heard),
    }


def heard_gateways(gateway: Gateway) -> set[str]:
    services = gateway.services
    others = (s.presence.id for s in services.listed() if s.presence.kind == "gateway")
    return {gateway.id, *(name for name in others if services.state_of(name) in WORKING)}


def coverage(gateway: Gateway, viewer: Client, only_stalls: bool) -> Json:
    """What an answer that is empty does not rule out."""
    services = gateway.services
    gaps = [f"{gateway.id} is still copying the log of {name}" for name in gateway.log_sync.behind]
    if services.bus_outage:
        gaps = [f"other gateways' latest requests are missing: {services.bus_outage.reason}"]
    gaps += [
        f"the last requests of {s.presence.id} may be missing, since it is {s.state}"
        for s in services.listed()
        if s.presence.kind == "gateway" and s.state in ("down", "frozen")
    ]
    since = gateway.log.known_since(viewer.sees, only_stalls)
    return {"known_since": timestamp(since), "not_known": gaps}


def _absence(absence: Absence | None) -> Json | None:
    if absence is None:
        return None
    duration_ms = round((absence.until - absence.since) * 1e3)
    return {
        "state": absence.state,
        "started": _loop_timestamp(absence.since),
        "duration_ms": duration_ms,
    }


def _service_entry(gateway: Gateway, service: Service, viewer: Client) -> Json:
    presence, state = service.presence, gateway.services.state_of(service.presence.id)
    is_current = state == service.state
    return {
        "id": presence.id,
        "kind": presence.kind,
        "model": presence.model or None,
        "where": f"{presence.machine}, pid {presence.pid}" if viewer.sees_all else None,
        "state": state,
        "since": _loop_timestamp(service.since if is_current else service.heard),
        "detail": service.detail if is_current else "",
        "problem": str(service) if is_current and gateway.services.is_problem(service) else None,
        "replaced": service.is_replaced,
        "last_absence": _absence(service.absence),
    }


def _bus_entry(gateway: Gateway, viewer: Client) -> Json:
    services, outage = gateway.services, gateway.services.bus_outage
    return {
        "id": "nats",
        "kind": "nats",
        "model": None,
        "where": services.bus_address if viewer.sees_all else None,
        "state": services.bus_state,
        "since": _loop_timestamp(services.bus_since),
        "detail": outage.reason if outage else "",
        "problem": outage and outage.reason,
        "replaced": False,
        "last_absence": _absence(services.bus_absence),
    }


def service_entries(gateway: Gateway, viewer: Client) -> list[Json]:
    listed = gateway.services.listed()
    listed.sort(key=lambda s: (_KINDS.index(s.presence.kind), s.presence.model, s.presence.id))
    bus = [_bus_entry(gateway, viewer)] if gateway.services.bus_address else []
    if not any(service.presence.kind == "allocator" for service in listed):
        bus.append(_UNHEARD_ALLOCATOR | {"where": "" if viewer.sees_all else None})
    return [*bus, *(_service_entry(gateway, service, viewer) for service in listed)]
