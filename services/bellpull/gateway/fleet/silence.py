"""Finds the attempts that nobody speaks for any more.

An engine names each of its attempts every tick. An allocator speaks for all that wait in a line at
once, so those cost nothing here. A new attempt is given as long as the bus has lately taken.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from bellpull.gateway.fleet.job import Track
from bellpull_schemas.messages import QueueNews

SILENCE_TICKS = 5
MOST_DELAY_TICKS = 20
REMEMBERED_ATTEMPTS = 256


@dataclass
class _Line:
    serial: int
    silent_ticks: int = 0
    tracks: dict[Track, None] = field(default_factory=dict)


class Silence:
    def __init__(self) -> None:
        self.ticks = 0
        self.watched: dict[Track, None] = {}  # sent, and in no line
        self._lines: dict[str, _Line] = {}
        self._delay_ticks = 0.0  # from sending an attempt to the first word of it
        self._given_up: OrderedDict[int, int] = OrderedDict()  # unnamed attempts, and their ticks

    def sent(self, track: Track) -> None:
        track.sent_tick, track.silent_ticks = self.ticks, 0
        self.watched[track] = None

    def _learn(self, sent_tick: int) -> None:
        """It rises at once, and falls by halves."""
        ticks = min(MOST_DELAY_TICKS, max(0, self.ticks - sent_tick - 1))
        self._delay_ticks = max(ticks, (self._delay_ticks + ticks) / 2)

    def heard_too_late(self, attempt: int) -> None:
        """Word of an attempt that was given up shows that the bus is only slow."""
        if (sent_tick := self._given_up.pop(attempt, None)) is not None:
            self._learn(sent_tick)

    def heard(self, track: Track) -> None:
        if track.sent_tick is not None:
            self._learn(track.sent_tick)
        track.sent_tick, track.silent_ticks = None, 0
        if track.line:
            self.forget(track)
            self.watched[track] = None

    def queued(self, track: Track, line: str) -> None:
        self.heard(track)
        self.forget(track)
        track.line = line
        self._lines[line].tracks[track] = None

    def forget(self, track: Track) -> None:
        self.watched.pop(track, None)
        if line := self._lines.get(track.line or ""):
            line.tracks.pop(track, None)
        track.line = None

    def follow(self, news: QueueNews) -> list[Track] | None:
        """The tracks whose fate a lost message may have told, or None if this news is stale."""
        has_changes = bool(news.queued or news.placed)
        line = self._lines.setdefault(news.line, _Line(news.serial - has_changes))
        if (missed := news.serial - has_changes - line.serial) < 0:
            return None
        line.serial, line.silent_ticks = news.serial, 0
        return list(line.tracks) if missed else []

    def tick(self) -> list[Track]:
        """Those that have fallen silent."""
        self.ticks += 1
        silent: list[Track] = []
        for name, line in list(self._lines.items()):
            line.silent_ticks += 1
            if line.silent_ticks > SILENCE_TICKS:
                silent += self._lines.pop(name).tracks
        patience = SILENCE_TICKS + int(2 * self._delay_ticks)
        for track in self.watched:
            track.silent_ticks += 1
            if track.silent_ticks > (SILENCE_TICKS if track.engine else patience):
                silent.append(track)
        if unnamed := next((track for track in silent if track.sent_tick is not None), None):
            self._given_up[unnamed.attempt] = unnamed.sent_tick or 0
            if len(self._given_up) > REMEMBERED_ATTEMPTS:
                self._given_up.popitem(last=False)
        return sorted(silent, key=lambda track: track.attempt)
