"""Every service and its state, as this gateway hears them.

Silence alone does not say what has happened. So NATS is asked whether a silent service still has
its connection, and the gateway listens for its own heartbeat, to know when the fault is the bus's.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from bellpull.bus.base import Bus
from bellpull.gateway.observability.outages import Outage, Outages
from bellpull.telemetry.stalls import Cause
from bellpull_schemas import subjects
from bellpull_schemas.messages import TICK_S
from bellpull_schemas.presence import OwnState, Ping, Presence

# In ticks of silence. The bus is judged first, and a service before the failover gives it up.
PING_TICKS, BUS_SILENCE_TICKS, SILENCE_TICKS = 3, 4, 5
# Heartbeats that were held up on the way all arrive within this time of the first.
BACKLOG_S = 0.5
# How long a service that has gone stays in the list.
STOPPED_S, REPLACED_S, DOWN_S = 60, 600, 3600
MISSED_S = 300

State = OwnState | Literal["down", "frozen", "cut_off", "unknown"]

WORKING: tuple[State, ...] = ("up", "starting", "draining")
_GONE: tuple[State, ...] = ("down", "failed", "stopped", "unloaded")
_VERBS: dict[State, str] = {
    "down": "is down",
    "frozen": "is frozen",
    "failed": "has failed",
    "hung": "is hung",
    "lacks_stage": "has lost a stage",
    "stopped": "has shut down",
    "unloaded": "was unloaded",
}
_DETAILS: dict[State, str] = {
    "down": "its connection to NATS has closed, so it has ended or is cut off",
    "frozen": "it is connected to NATS but silent, so it stands still or its network drops packets",
    "failed": "its log has the cause",
}
_CAUSES: dict[str, dict[State, Cause]] = {
    "engine": {
        **dict.fromkeys(_GONE, Cause.ENGINE_DOWN),
        "unloaded": Cause.MODEL_LOAD,
        "frozen": Cause.ENGINE_FROZEN,
        "cut_off": Cause.CUT_OFF,
        "hung": Cause.ENGINE_HUNG,
        "lacks_stage": Cause.STAGE_LOST,
    },
    "allocator": {
        **dict.fromkeys(_GONE, Cause.ALLOCATOR_DOWN),
        "frozen": Cause.ALLOCATOR_FROZEN,
        "cut_off": Cause.CUT_OFF,
    },
}


@dataclass
class Absence:
    """A silence that is over."""

    state: State
    since: float
    until: float
    ticks_before: int = 0
    outage: Outage | None = None


@dataclass(eq=False)
class Service:
    presence: Presence  # the latest
    heard: float
    since: float  # in its state
    state: State = "unknown"
    silent_ticks: int = 0
    is_replaced: bool = False  # another of its kind has started since it fell silent
    absence: Absence | None = None  # the latest
    outage: Outage | None = None

    @property
    def role(self) -> tuple[str, str]:
        return self.presence.kind, self.presence.model

    @property
    def detail(self) -> str:
        own = self.presence.condition
        return (own.detail if self.state == own.state else "") or _DETAILS.get(self.state, "")

    @property
    def is_alarming(self) -> bool:
        return self.state not in (*WORKING, "stopped", "unloaded") and not self.is_replaced

    def __str__(self) -> str:
        said = f"{self.presence.id} {_VERBS[self.state]}"
        return f"{said}: {self.detail}" if self.detail else said


class Services:
    def __init__(
        self, bus: Bus, gateway: str, outages: Outages, on_outage: Callable[[str], object]
    ) -> None:
        """`on_outage` is told of a model, or "" for all, that has lost or got what it needs."""
        self._bus = bus
        self._gateway = gateway
        self._outages = outages
        self._on_outage = on_outage
        self._now = asyncio.get_running_loop().time
        self._all: dict[str, Service] = {}
        self._pings: dict[Service, asyncio.Task[None]] = {}
        self._echoed = self._now()  # when this gateway last heard its own heartbeat
        self._echo_ticks = 0
        self._was_connected = False
        self.bus_outage: Outage | None = None
        self.bus_state: State = "up"
        self.bus_since = self._now()  # in that state
        self.bus_absence: Absence | None = None

    @property
    def bus_address(self) -> str:
        return self._bus.address

    def on_presence(self, presence: Presence) -> None:
        now = self._now()
        if presence.id == self._gateway:
            self._on_echo(now)
        if (service := self._all.get(presence.id)) is None:
            service = Service(presence, now, now)
            self._note_replacement(service)
            self._all[presence.id] = service
        elif presence.ticks < service.presence.ticks:
            return
        elif service.state in ("down", "frozen"):
            service.absence = Absence(
                "frozen", service.heard, now, service.presence.ticks, service.outage
            )
        elif service.state in _GONE:
            return
        if service.absence and now - service.absence.until < BACKLOG_S:
            _judge_absence(service.absence, presence, now)
        service.presence, service.heard = presence, now
        service.silent_ticks, service.is_replaced = 0, False
        self._change(service, presence.condition.state, now)

    def _on_echo(self, now: float) -> None:
        self._echoed, self._echo_ticks, self._was_connected = now, 0, True
        if outage := self.bus_outage:
            self.bus_absence = Absence(self.bus_state, outage.since, now)
            self._outages.end(outage, now)
            self.bus_outage, self.bus_state, self.bus_since = None, "up", now
            self._on_outage("")

    def _note_replacement(self, new: Service) -> None:
        for old in self._all.values():
            is_missed = old.silent_ticks > 1 and old.state != "stopped" and not old.is_replaced
            if is_missed and old.role == new.role:
                old.is_replaced = True
                return

    def _change(self, service: Service, state: State, since: float) -> None:
        presence, was_working = service.presence, service.state in WORKING
        if state == service.state:
            if service.outage:  # an engine may learn only later which stage it lacks
                service.outage.lost_stage = (
                    service.outage.lost_stage or presence.condition.lost_stage
                )
            return
        service.state, service.since = state, since
        if service.outage:
            self._outages.end(service.outage, since)
            service.outage = None
        is_back = state in WORKING and not was_working
        if is_back and (self._outages.end_for(presence.kind, presence.model) or service.absence):
            self._on_outage(presence.model)
        if cause := _CAUSES.get(presence.kind, {}).get(state):
            others = (s for s in self._all.values() if s.role == service.role)
            outage = Outage(presence.kind, presence.id, cause, str(service), since)
            outage.model, outage.lost_stage = presence.model, presence.condition.lost_stage
            outage.is_last = not any(other.state in WORKING for other in others)
            service.outage = self._outages.begin(outage)
            if outage.is_last:
                self._on_outage(presence.model)

    def tick(self) -> None:
        self._judge_bus()
        now = self._now()
        for name, service in list(self._all.items()):
            service.silent_ticks = 0 if self.bus_outage else service.silent_ticks + 1
            if service.state in _GONE:
                if now - service.since > _kept_s(service):
                    del self._all[name]
                    if service.outage and not service.outage.is_last:
                        self._outages.end(service.outage, now)
            elif name != self._gateway and service.silent_ticks >= PING_TICKS:
                if service not in self._pings:
                    self._pings[service] = asyncio.create_task(self._ping(service))
                if service.silent_ticks >= SILENCE_TICKS:
                    self._change(service, "frozen", service.heard)

    def _judge_bus(self) -> None:
        self._echo_ticks += 1
        is_connected = self._bus.is_connected
        if self._echo_ticks < BUS_SILENCE_TICKS and (is_connected or not self._was_connected):
            return
        if self.bus_outage is None:
            outage = Outage("nats", "nats", Cause.NATS_DOWN, "", self._echoed)
            self.bus_outage, self.bus_since = self._outages.begin(outage), self._echoed
            self._on_outage("")
        self.bus_state = "frozen" if is_connected else "down"
        how = "does not answer: it is frozen" if is_connected else "cannot be reached: it is down"
        self.bus_outage.reason = f"NATS {how}, or {self._gateway} is cut off from it"

    async def _ping(self, service: Service) -> None:
        heard = service.heard
        try:
            is_gone = await self._bus.lacks_subscriber(subjects.ping(service.presence.id), Ping())
        finally:
            del self._pings[service]
        if is_gone and service.heard == heard:
            self._change(service, "down", self._now() if service.state == "frozen" else heard)

    def state_of(self, name: str) -> State:
        """While this gateway is without the bus, it knows only who had gone before."""
        if name == self._gateway:
            return "cut_off" if self.bus_outage else self._own_state
        if (service := self._all.get(name)) is None:
            return "unknown"
        return "unknown" if self.bus_outage and service.state not in _GONE else service.state

    @property
    def _own_state(self) -> State:
        own = self._all.get(self._gateway)
        return own.state if own else "starting"

    def listed(self) -> list[Service]:
        """A host whose engines fare as it does would only repeat what they say."""
        known = self._all.values()
        hosting = {_process_and_fate(s) for s in known if s.presence.kind == "engine"}
        return [
            s for s in known if s.presence.kind != "host" or _process_and_fate(s) not in hosting
        ]

    def is_problem(self, service: Service) -> bool:
        """One that is long gone is none while others do its work. It may not be meant to return."""
        if service.state in _GONE and self._now() - service.since > MISSED_S:
            alike = (other for other in self._all.values() if other.role == service.role)
            return service.is_alarming and not any(other.state in WORKING for other in alike)
        return service.is_alarming

    def why_none(self, kind: Literal["engine", "allocator"], model: str | None = None) -> str:
        """Names the outage that has left none of this kind working, if there is one."""
        if self.bus_outage:
            return self.bus_outage.reason
        own = [s for s in self._all.values() if s.presence.kind == kind]
        own = [s for s in own if model in (None, s.presence.model)]
        if any(s.state in WORKING for s in own):
            return ""
        return next((str(s) for s in reversed(own) if s.is_alarming), "")


def _judge_absence(absence: Absence, presence: Presence, now: float) -> None:
    """Only a service that is back shows whether it stood still, or ran and was not heard."""
    ran_s = (presence.ticks - absence.ticks_before - 1) * TICK_S - (now - absence.until)
    absence.state = "cut_off" if ran_s > (absence.until - absence.since) / 2 else "frozen"
    if outage := absence.outage:
        outage.cause = _CAUSES[presence.kind][absence.state]
        how = "cut off from NATS" if absence.state == "cut_off" else "frozen"
        outage.reason = f"{presence.id} was {how}"


def _process_and_fate(service: Service) -> tuple[str, int, State]:
    """A restarted container has the same machine and pid."""
    fate = service.state if service.state in ("down", "frozen", "stopped", "failed") else "up"
    return service.presence.machine, service.presence.pid, fate


def _kept_s(service: Service) -> float:
    if service.state in ("stopped", "unloaded"):
        return STOPPED_S
    return REPLACED_S if service.is_replaced else DOWN_S
