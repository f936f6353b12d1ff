"""Shares of what requests can use up. A request is charged before it spends, and owners take turns.

An owner is an API key, or on a server without keys a client's address.
"""

import asyncio
from collections import Counter, OrderedDict, deque

from bellpull.gateway.errors import ApiError


class Charge:
    def __init__(self, budget: "Budget", owner: str) -> None:
        self.amount = 0
        self.owner = owner
        self._budget = budget

    def try_resize(self, amount: int) -> bool:
        return self._budget.try_resize(self, amount)

    def release(self) -> None:
        self.try_resize(0)


class Budget:
    """No charge is larger than one owner's part, so whatever waits is served in the end."""

    def __init__(self, each: int, total: int, purpose: str, max_waiting: int | None = None) -> None:
        self._each = each
        self._left = total
        self._purpose = purpose
        self._max_waiting = max_waiting  # for each owner
        self._held: Counter[str] = Counter()
        self._waiting: OrderedDict[str, deque[tuple[Charge, int, asyncio.Future[None]]]]
        self._waiting = OrderedDict()  # the next in turn first

    def _grow(self, charge: Charge, amount: int) -> bool:
        more = min(amount, self._each) - charge.amount
        if more > min(self._left, self._each - self._held[charge.owner]):
            return False
        charge.amount += more
        self._left -= more
        self._held[charge.owner] += more
        if not self._held[charge.owner]:
            del self._held[charge.owner]
        return True

    def try_resize(self, charge: Charge, amount: int) -> bool:
        shrinks = amount < charge.amount
        fits = self._grow(charge, amount)
        if shrinks:
            self._wake()
        return fits

    def _wake(self) -> None:
        while any(map(self._serve, sorted(self._waiting, key=self._held.__getitem__))):
            pass

    def _serve(self, owner: str) -> bool:
        waiters = self._waiting[owner]
        charge, amount, granted = waiters[0]
        if not granted.cancelled():
            if not self._grow(charge, amount):
                return False
            granted.set_result(None)
        waiters.popleft()
        self._waiting.move_to_end(owner)
        if not waiters:
            del self._waiting[owner]
        return True

    async def take(self, owner: str, amount: int = 1) -> Charge:
        charge = Charge(self, owner)
        if owner not in self._waiting and self._grow(charge, amount):
            return charge
        if len(self._waiting.get(owner, ())) == self._max_waiting:
            message = f"{self._max_waiting} requests are waiting {self._purpose}; retry shortly"
            raise ApiError(429, message, "queue_full")
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append((charge, amount, granted))
        try:
            await granted
        except asyncio.CancelledError:
            charge.release()
            self._wake()
            raise
        return charge


class MemoryBudget:
    """Small charges have a part of their own, so that they never wait behind large ones."""

    OWNERS_AT_ONCE = 4  # that can each use the whole of their part
    LARGE_BYTES = 1 << 20

    def __init__(self, small: int, large: int, purpose: str) -> None:
        self._small = Budget(small, self.OWNERS_AT_ONCE * small, purpose, 1024)
        self._large = Budget(large, self.OWNERS_AT_ONCE * large, purpose, 64)

    async def take(self, owner: str, size: int) -> Charge:
        return await (self._large if size >= self.LARGE_BYTES else self._small).take(owner, size)


class Budgets:
    """A request takes these in this order, so no two requests can wait for each other."""

    def __init__(self, size: int, connections: int) -> None:
        """`size` is in bytes, for each owner."""
        self.requests = Budget(connections * 3 // 4, connections, "for a connection")
        self.arrivals = Budget(2, 16, "to be let in")  # in one turn of the event loop
        self.uploads = MemoryBudget(size // 4, size // 2, "to be uploaded")
        self.reading = MemoryBudget(size // 4, size // 2, "to be read")
        self.images = Budget(size, MemoryBudget.OWNERS_AT_ONCE * size, "for image memory", 64)
        self.prompts = MemoryBudget(size, size, "for room in the queue")
        self.replies = Budget(size, MemoryBudget.OWNERS_AT_ONCE * size, "to be sent")
        self.lookups = Budget(2, 8, "to be looked up", 64)
        self.reports = Budget(4, 8, "for the engines' reports", 64)
