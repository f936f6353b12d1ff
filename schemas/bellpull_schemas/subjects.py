"""Where messages go. Only ids enter a subject, never anything that a user wrote."""

import secrets

from bellpull_schemas import cards as c
from bellpull_schemas import hosts as h
from bellpull_schemas import messages as m
from bellpull_schemas import presence as p
from bellpull_schemas import reports as r
from bellpull_schemas import request_log as rl
from bellpull_schemas import stages as s

ALLOCATOR = "bellpull.allocator"
FROM_GATEWAYS = "bellpull.gateways"
STATUS = "bellpull.status"
HOSTS = "bellpull.hosts"
STAGES = "bellpull.stages"
PRESENCE = "bellpull.presence"
REQUEST_LOG = "bellpull.log"
USAGE = "bellpull.usage"


def engine(engine_id: str) -> str:
    return f"bellpull.engine.{engine_id}"


def host(host_id: str) -> str:
    return f"bellpull.host.{host_id}"


def stage(service_id: str) -> str:
    """Of a stage, or of an engine for what its stages send it."""
    return f"bellpull.stage.{service_id}"


def gateway(gateway_id: str) -> str:
    return f"bellpull.gateway.{gateway_id}"


def request_log(gateway_id: str) -> str:
    return f"bellpull.log.{gateway_id}"


def ping(service_id: str) -> str:
    return f"bellpull.ping.{service_id}"


def cards(gateway_id: str) -> str:
    return f"bellpull.cards.{gateway_id}"


def machine(machine_id: str) -> str:
    return f"bellpull.machine.{machine_id}"


def new_id(kind: str) -> str:
    """A restarted service gets a new id, so that nothing meant for the old one reaches it."""
    return f"{kind}-{secrets.token_hex(4)}"


CHANNELS: dict[str, tuple[str, list[type[m.Message]]]] = {
    "allocator": (ALLOCATOR, [m.Submit, m.Snapshot, m.Refusal]),
    "fromGateways": (FROM_GATEWAYS, [m.Heartbeat, m.Cancel]),
    "status": (STATUS, [m.EngineStatus]),
    "hosts": (HOSTS, [h.HostStatus]),
    "host": (host("{id}"), [h.LoadRequest, h.UnloadRequest]),
    "machine": (machine("{id}"), [m.CoreClaim]),
    "cards": (cards("{id}"), [c.CardPiece]),
    "presence": (PRESENCE, [p.Presence]),
    "ping": (ping("{id}"), [p.Ping]),
    "logs": (REQUEST_LOG, [rl.LogChanges]),
    "log": (request_log("{id}"), [rl.LogRequest, rl.LogChanges]),
    "usage": (USAGE, [m.Usage]),
    "engine": (
        engine("{id}"),
        [m.Placement, m.Probe, m.Resync, m.TilePixels, c.CardRequest, r.ReportRequest],
    ),
    "stages": (STAGES, [s.StageOffer]),
    "stage": (
        stage("{id}"),
        [s.Assignment, s.Release, s.OfferRefusal, s.StageStatus, s.Handoff, s.StageMasks],
    ),
    "gateway": (
        gateway("{id}"),
        [m.QueueNews, m.Rejected, m.Frame, m.TileRequest, c.ModelCard, r.Report],
    ),
}
