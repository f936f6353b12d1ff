"""Fair shares of the slots: who holds how many, and who must give one up.

Owners get equal shares, and an owner's requests get equal shares of the owner's.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bellpull_schemas.messages import Slot

# A sequence that has yielded reads its last page again, 8 rows on average. One turn for this many
# rows keeps that to 3% of an engine's work.
ROWS_FOR_A_TURN = 256
MOST_TURNS = 4
# A slot often comes free within this time, which is cheaper than a turn.
TURN_WAIT_S = 0.5
LEAST_SERVED_ROWS = 16


class Holder(NamedTuple):
    owner: int
    request: int


class Shares:
    def __init__(self) -> None:
        self.by_owner: Counter[int] = Counter()
        self.by_request: Counter[int] = Counter()

    def add(self, owner: int, request: int, slots: int) -> None:
        for counts, key in ((self.by_owner, owner), (self.by_request, request)):
            counts[key] += slots
            if not counts[key]:
                del counts[key]


def over_their_share(slots: Sequence[Slot], shares: Shares, waiter: Holder) -> list[int]:
    """The slots of the request that holds most, if it would hold no fewer than the waiter after."""
    held, own = shares.by_owner, shares.by_owner[waiter.owner]
    least = shares.by_request[waiter.request] + 2

    def wealth(slot: Slot) -> tuple[int, int] | None:
        in_request = shares.by_request[slot.request]
        is_richer = (
            in_request >= least if slot.owner == waiter.owner else held[slot.owner] > own + 1
        )
        return (held[slot.owner], in_request) if is_richer else None

    wealths = [wealth(slot) for slot in slots]
    most = max(filter(None, wealths), default=None)
    return [index for index, found in enumerate(wealths) if found and found == most]


def due_to_yield(slots: Sequence[Slot], shares: Shares, waiter: Holder, tokens: int) -> list[int]:
    """With more requests than slots, they take turns. The waiter asks for so many `tokens`.

    An owner that holds any slot takes turns only with itself. A sequence that will soon end,
    and sooner than the waiter would, is left to do so.
    """
    is_holder = shares.by_owner[waiter.owner] > 0
    return [
        index
        for index, slot in enumerate(slots)
        if (slot.owner == waiter.owner or not is_holder)
        and slot.served >= LEAST_SERVED_ROWS
        and slot.left > min(tokens, ROWS_FOR_A_TURN)
    ]
