"""The summaries of the whole fleet's recent requests."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from bellpull_schemas.request_log import RequestSummary, Shortfall

KEPT_S = 24 * 3600
MOST_BYTES = 40 << 20
# Beside its encoded summary: for an entry, and for each stall, which is kept decoded too.
ENTRY_BYTES, STALL_BYTES = 750, 2200
# Summaries come nearly in the order of their times, except while a log is being copied.
DISORDER_S = 5.0
DROPPED_AT_ONCE = 16  # since finding the largest share takes a look at all

_decode = msgspec.msgpack.Decoder(RequestSummary).decode


class _Share(NamedTuple):
    """Room is made in the largest, so a flood pushes out no other key, and no stall."""

    tenant: str
    has_stalls: bool


class _Entry(NamedTuple):
    serial: int
    version: int
    trace_id: str
    as_of: float
    share: _Share
    size: int
    data: bytes  # objects would take five times the memory


class RequestLog:
    def __init__(self) -> None:
        self.since = time.time()  # nothing is known of requests that ended before
        self.serial = 0  # of the latest change
        self.stalled: dict[str, RequestSummary] = {}
        self._entries: dict[str, _Entry] = {}  # in the order of their serials
        self._shares: defaultdict[_Share, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._sizes: Counter[_Share] = Counter()
        self._size = 0
        self._disordered: set[_Share] = set()
        self._dropped_until: dict[_Share, float] = {}

    def add(self, summary: RequestSummary) -> None:
        if known := self._entries.get(summary.id):
            if known.version >= summary.version:
                return
            self._remove(summary.id)
        self.serial += 1
        data, share = (
            msgspec.msgpack.encode(summary),
            _Share(summary.tenant, summary.stall_count > 0),
        )
        size = len(data) + ENTRY_BYTES + STALL_BYTES * summary.stall_count
        self._entries[summary.id] = _Entry(
            self.serial, summary.version, summary.trace_id, summary.as_of, share, size, data
        )
        newest = next(reversed(self._shares[share]), summary.id)
        if self._entries[newest].as_of > summary.as_of + DISORDER_S:
            self._disordered.add(share)
        self._shares[share][summary.id] = None
        self._sizes[share] += size
        self._size += size
        if share.has_stalls:
            self.stalled[summary.id] = summary

    def _remove(self, request: str) -> _Entry:
        entry = self._entries.pop(request)
        self.stalled.pop(request, None)
        self._size -= entry.size
        self._sizes[entry.share] -= entry.size
        del self._shares[entry.share][request]
        if not self._shares[entry.share]:
            del self._shares[entry.share], self._sizes[entry.share]
        return entry

    def _make_room(self) -> None:
        share = max(self._sizes, key=self._sizes.__getitem__)
        for _ in range(min(DROPPED_AT_ONCE, len(self._shares[share]))):
            self.add_shortfall(
                Shortfall(*share, self._remove(next(iter(self._shares[share]))).as_of)
            )

    def add_shortfall(self, shortfall: Shortfall) -> None:
        share = _Share(shortfall.tenant, shortfall.has_stalls)
        self._dropped_until[share] = max(shortfall.until, self._dropped_until.get(share, 0.0))

    @property
    def shortfalls(self) -> list[Shortfall]:
        return [Shortfall(*share, until) for share, until in self._dropped_until.items()]

    def trim(self) -> None:
        """Drops what is too old, or too much. It is called every tick."""
        for share in self._disordered.intersection(self._shares):
            ordered = sorted(self._shares[share], key=lambda request: self._entries[request].as_of)
            self._shares[share] = OrderedDict.fromkeys(ordered)
        self._disordered.clear()
        while self._size > MOST_BYTES:
            self._make_room()
        oldest = time.time() - KEPT_S
        for requests in list(self._shares.values()):
            while requests and self._entries[first := next(iter(requests))].as_of < oldest:
                self._remove(first)
        self._dropped_until = {s: at for s, at in self._dropped_until.items() if at > oldest}

    def known_since(self, sees: Callable[[str], bool], only_stalls: bool) -> float:
        """The time from which it has every request of these tenants, or every one with stalls."""
        dropped = (
            until
            for share, until in self._dropped_until.items()
            if sees(share.tenant) and (share.has_stalls or not only_stalls)
        )
        return max(self.since, time.time() - KEPT_S, *dropped)

    def find(self, name: str, sees: Callable[[str], bool], most: int) -> list[RequestSummary]:
        """By a request's id or a trace's. Those that changed last come first."""
        if entry := self._entries.get(name):
            found = [entry]
        else:
            found = [entry for entry in reversed(self._entries.values()) if entry.trace_id == name]
        return [_decode(e.data) for e in [e for e in found if sees(e.share.tenant)][:most]]

    def changes_after(self, serial: int) -> Iterator[tuple[int, RequestSummary, int]]:
        """Each with its serial and its encoded size."""
        later = (entry for entry in self._entries.values() if entry.serial > serial)
        return ((entry.serial, _decode(entry.data), len(entry.data)) for entry in later)
