"""The requests that wait for one model."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.trace import Span

from bellpull.bus.base import Headers
from bellpull_schemas.messages import Submit


@dataclass(eq=False)
class Waiting:
    submit: Submit  # its attempts shrink as they are placed
    headers: Headers
    span: Span
    since: float


class FairQueue:
    """Tenants take turns, and each tenant's requests keep their order."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, deque[Waiting]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Waiting]:
        """In the order of service, as far as the first of each tenant goes."""
        for line in self._lines.values():
            yield from line

    def length_of(self, tenant: str) -> int:
        return len(self._lines.get(tenant, ()))

    def add(self, waiting: Waiting, goes_first: bool) -> None:
        line = self._lines.setdefault(waiting.submit.tenant, deque())
        if goes_first:
            line.appendleft(waiting)
        else:
            line.append(waiting)
        self._length += 1

    def end_turn(self, tenant: str) -> None:
        if tenant in self._lines:
            self._lines.move_to_end(tenant)

    def remove(self, waiting: Waiting) -> None:
        line = self._lines[waiting.submit.tenant]
        line.remove(waiting)
        self._length -= 1
        if not line:
            del self._lines[waiting.submit.tenant]
