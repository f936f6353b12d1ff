"""The fleet at one moment, as the monitor shows it."""

from typing import Any

import msgspec

from bellpull.gateway.http.diagnosis.entries import heard_gateways, service_entries
from bellpull.gateway.limits.context import Client
from bellpull.gateway.service import Gateway
from bellpull_schemas.messages import EngineStatus
from bellpull_schemas.reports import Report, SlotReport

_COUNTERS = {
    f"bellpull_{name}_total": name
    for name in (
        *("generated_tokens", "prompt_tokens", "prefix_hit_tokens", "preemptions"),
        *("moe_cache_hits", "moe_cache_misses", "drafted_tokens", "accepted_tokens"),
    )
}


def slot_for(viewer: Client, slot: SlotReport) -> dict[str, Any]:
    """A viewer sees only the state of another key's slot."""
    if not viewer.sees(slot.tenant):
        slot = SlotReport(slot.id, slot.group, slot.state, spare=slot.spare)
    return {name: value for name, value in msgspec.structs.asdict(slot).items() if name != "tenant"}


def _described(viewer: Client, report: Report) -> dict[str, Any]:
    samples = [sample for family in report.metrics for sample in family.samples]
    return {
        "slots": [slot_for(viewer, slot) for slot in report.slots],
        "windows": report.windows,
        "remote_stages": report.remote_stages,
        "counts": {_COUNTERS[name]: value for name, _, value in samples if name in _COUNTERS},
        "kv": {labels["state"]: n for name, labels, n in samples if name == "bellpull_kv_tokens"},
    }


def _engine(viewer: Client, status: EngineStatus, report: Report | None) -> dict[str, Any]:
    return {
        "id": status.engine,
        "model": status.model,
        "stages": status.stages,
        "groups": status.groups,
        "draining": status.draining,
        "hung": status.halted,
        "waits_for": status.waits_for,
        "report": report and _described(viewer, report),
    }


def _problem(gateway: Gateway) -> str | None:
    problem, fleet = gateway.problem(), gateway.fleet
    if problem and fleet.load_error and not fleet.is_loading and not fleet.engines:
        return f"{problem}: {fleet.load_error}"
    return problem


def _queued(gateway: Gateway) -> int:
    """At all gateways. The allocator drops the sequences of one that is silent."""
    others = heard_gateways(gateway) - {gateway.id}
    heard = (s.presence for s in gateway.services.listed() if s.presence.id in others)
    return gateway.tracker.queued + sum(presence.condition.queued for presence in heard)


async def fleet_state(gateway: Gateway, viewer: Client, windows_s: float) -> dict[str, Any]:
    # Windows would show the lengths of other keys' prompts.
    has_windows = viewer.sees_all or len(gateway.keys) == 1
    windows_s *= has_windows
    statuses = dict(gateway.fleet.engines)
    reports = {r.engine: r for r in await gateway.reports.gather(statuses, windows_s=windows_s)}
    return {
        "gateway": gateway.id,
        "problem": _problem(gateway),
        "services": service_entries(gateway, viewer),
        "queued": _queued(gateway),
        "engines": [_engine(viewer, statuses[n], reports.get(n)) for n in sorted(statuses)],
        "has_windows": has_windows,
    }
