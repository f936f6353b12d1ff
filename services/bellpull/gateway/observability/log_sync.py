"""Keeps this gateway's log of requests the same as the other gateways'.

Each tells all others of its own requests every tick. One that is new, or has missed something,
copies the rest from another, so the log outlives any gateway and survives a rollout.

A log numbers its changes, whoever's requests they are. Say that this gateway has `copied` a peer's
up to 40. If the peer's next broadcast is of the changes after 40, nothing is missing. If it is of
those after 52, one was lost, and this gateway asks for all after 40.
"""

from dataclasses import dataclass, replace

from bellpull.bus.base import Bus, Headers
from bellpull.bus.silence import Silence
from bellpull.gateway.observability.request_log import RequestLog
from bellpull_schemas import subjects
from bellpull_schemas.messages import TICK_S, Message
from bellpull_schemas.request_log import LogChanges, LogRequest, LogState, RequestSummary

PIECE_BYTES = 64 << 10  # of a copy, so that it holds up neither the bus nor an event loop
ANSWER_TICKS = 8
KEPT_PEER_TICKS = round(3600 / TICK_S)


@dataclass
class _Peer:
    since: float = float("inf")  # of its log
    latest: int = 0  # its serial
    copied: int = 0  # the serial up to which no change to its own requests is missing here


@dataclass
class _Copy:
    source: str
    after: int
    is_whole: bool  # it began with the source's first change


class LogSync:
    def __init__(self, bus: Bus, gateway: str, log: RequestLog) -> None:
        self._bus = bus
        self._gateway = gateway
        self._log = log
        self._unsent: dict[str, RequestSummary] = {}
        self._sent_serial = 0
        self._peers: dict[str, _Peer] = {}
        self._known = Silence[str](KEPT_PEER_TICKS)
        self._live = Silence[str](ANSWER_TICKS)
        self._copy: _Copy | None = None
        self._answering = Silence[None](ANSWER_TICKS)
        bus.subscribe(subjects.REQUEST_LOG, self._on_broadcast)
        bus.subscribe(subjects.request_log(gateway), self._receive)

    @property
    def behind(self) -> list[str]:
        """The gateways that have something which this one still lacks."""
        return [name for name in self._live if self._is_behind(self._peers[name])]

    def _is_behind(self, peer: _Peer) -> bool:
        return peer.copied < peer.latest or peer.since < self._log.since

    def add_own(self, summary: RequestSummary) -> None:
        self._log.add(summary)
        self._unsent[summary.id] = summary

    def publish(self) -> None:
        log, summaries = self._log, list(self._unsent.values())
        changes = LogChanges(self._gateway, log.since, self._sent_serial, log.serial, summaries)
        self._bus.publish(subjects.REQUEST_LOG, changes)
        self._unsent, self._sent_serial = {}, log.serial

    def tick(self) -> None:
        self.publish()
        self._live.tick()
        for name in self._known.tick():
            del self._peers[name]
        if self._answering.tick() and (copy := self._copy):
            self._copy = None
            if copy.source in self._live:
                self._ask(copy)
        self._start_copy()

    def _peer(self, name: str) -> _Peer:
        self._known.heard(name)
        return self._peers.setdefault(name, _Peer())

    def _on_broadcast(self, changes: Message, headers: Headers) -> None:
        if not isinstance(changes, LogChanges) or changes.gateway == self._gateway:
            return
        for summary in changes.summaries:
            self._log.add(summary)
        peer = self._peer(changes.gateway)
        self._live.heard(changes.gateway)
        peer.since, peer.latest = min(peer.since, changes.since), max(peer.latest, changes.up_to)
        if changes.after <= peer.copied:
            peer.copied = max(peer.copied, changes.up_to)
        self._start_copy()

    def _start_copy(self) -> None:
        if self._copy is None and (behind := self.behind):
            source = min(behind, key=lambda name: self._peers[name].since)
            peer = self._peers[source]
            after = 0 if peer.since < self._log.since else peer.copied
            self._ask(_Copy(source, after, is_whole=after == 0))

    def _ask(self, copy: _Copy) -> None:
        self._copy = copy
        self._answering.heard(None)
        self._bus.publish(subjects.request_log(copy.source), LogRequest(self._gateway, copy.after))

    def _receive(self, message: Message, headers: Headers) -> None:
        if isinstance(message, LogRequest):
            self._bus.publish(subjects.request_log(message.gateway), self._piece(message.after))
        elif isinstance(message, LogChanges):
            self._take_piece(message)

    def _piece(self, after: int) -> LogChanges:
        log, size = self._log, 0
        piece = LogChanges(self._gateway, log.since, after, log.serial)
        for serial, summary, summary_bytes in log.changes_after(after):
            piece.summaries.append(summary)
            if (size := size + summary_bytes) >= PIECE_BYTES:
                piece.up_to = serial
                return piece
        piece.state = LogState(log.shortfalls, {name: p.copied for name, p in self._peers.items()})
        return piece

    def _take_piece(self, piece: LogChanges) -> None:
        if not self._copy or (self._copy.source, self._copy.after) != (piece.gateway, piece.after):
            return
        for summary in piece.summaries:
            self._log.add(summary)
        if piece.state is None:
            self._ask(replace(self._copy, after=piece.up_to))
            return
        copied = {piece.gateway: piece.up_to}
        if self._copy.is_whole:  # then it has all that its source had, of anybody's requests
            self._log.since = min(self._log.since, piece.since)
            copied |= piece.state.copied
        for shortfall in piece.state.shortfalls:
            self._log.add_shortfall(shortfall)
        copied.pop(self._gateway, None)
        for name, serial in copied.items():
            peer = self._peer(name)
            peer.copied = max(peer.copied, serial)
        self._copy = None
        self._answering.forget(None)
        self._start_copy()
