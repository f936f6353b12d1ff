"""The requests that wait for one model. A search sees only the first few of each owner."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from opentelemetry.trace import Span

from bellpull.allocator.shares import Holder, Shares, is_short
from bellpull.bus.base import Headers
from bellpull_schemas.messages import Attempt, Submit

LOOK_AHEAD = 32


@dataclass(eq=False)
class Waiting:
    submit: Submit  # its attempts shrink as they are placed
    holder: Holder
    headers: Headers
    span: Span
    since: float


_RequestQueue = OrderedDict[Waiting, None]
_Requests = OrderedDict[int, _RequestQueue]


@dataclass
class _OwnerQueue:
    """One owner's requests, each kind in the order of arrival."""

    resumed: _Requests = field(default_factory=OrderedDict)
    new: _Requests = field(default_factory=OrderedDict)
    short: _Requests = field(default_factory=OrderedDict)  # also in `new`
    sequences: int = 0


def _firsts(requests: Iterable[_RequestQueue]) -> Iterator[Waiting]:
    return (next(iter(request)) for request in islice(requests, LOOK_AHEAD))


class FairQueue:
    def __init__(self) -> None:
        self._lines: OrderedDict[int, _OwnerQueue] = OrderedDict()  # by owner, in turn
        self.paused = self.paused_tokens = 0  # of waiting sequences that have had a slot

    def __bool__(self) -> bool:
        return bool(self._lines)

    def size_of(self, owner: int) -> tuple[int, int]:
        """How many new requests the owner has waiting, and how many sequences in all."""
        line = self._lines.get(owner)
        return (len(line.new), line.sequences) if line else (0, 0)

    def _poorest_first(self, shares: Shares) -> list[_OwnerQueue]:
        owners = sorted(self._lines, key=shares.by_owner.__getitem__)
        return [self._lines[owner] for owner in owners]

    def for_a_free_slot(self, shares: Shares) -> Iterator[Waiting]:
        """Owners and requests with the fewest slots come first; among equals, begun replies."""
        for line in self._poorest_first(shares):
            firsts = chain(_firsts(line.resumed.values()), _firsts(line.new.values()))
            yield from sorted(firsts, key=lambda w: shares.by_request[w.holder.request])

    def for_a_busy_slot(self, shares: Shares) -> list[Waiting]:
        """Short new requests come first, then other new ones, then paused ones."""
        lines = self._poorest_first(shares)
        kinds = zip(*((line.short, line.new, line.resumed) for line in lines), strict=True)
        ordered = (w for kind in kinds for requests in kind for w in _firsts(requests.values()))
        return list(dict.fromkeys(ordered))

    def add(self, waiting: Waiting, is_resumed: bool) -> None:
        owner, key = waiting.holder
        line = self._lines.setdefault(owner, _OwnerQueue())
        request = (line.resumed if is_resumed else line.new).setdefault(key, OrderedDict())
        if not is_resumed and not request and is_short(waiting.submit):
            line.short[key] = request
        request[waiting] = None
        self._count(waiting, 1)

    def _count(self, waiting: Waiting, sign: int) -> None:
        submit = waiting.submit
        self._lines[waiting.holder.owner].sequences += sign * len(submit.attempts)
        if submit.resumed and submit.attempts:
            self.paused += sign * len(submit.attempts)
            tokens = len(submit.prompt) + sum(len(attempt.generated) for attempt in submit.attempts)
            self.paused_tokens += sign * tokens

    def end_turn(self, owner: int) -> None:
        if owner in self._lines:
            self._lines.move_to_end(owner)

    def shrink(self, waiting: Waiting, left: list[Attempt]) -> None:
        """Keeps only the attempts in `left`. With none, the entry leaves the queue."""
        owner, key = waiting.holder
        line = self._lines[owner]
        self._count(waiting, -1)
        waiting.submit.attempts = left
        self._count(waiting, 1)
        if left:
            return
        waiting.span.end()
        for requests in (line.resumed, line.new, line.short):
            if (request := requests.get(key)) is not None:
                request.pop(waiting, None)
                if not request:
                    del requests[key]
        if not line.sequences:
            del self._lines[owner]
