"""Fair shares of the slots: who holds how many, and who must give one up.

Owners get equal shares, and an owner's requests get equal shares of the owner's.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bellpull_schemas.messages import Slot, Submit
from bellpull_schemas.pages import PAGE_TOKENS

# A sequence that has yielded reads its last page again, 8 rows on average. Allowing one yield,
# or turn, for this many rows keeps that to 3% of an engine's work.
ROWS_FOR_A_TURN = 256
MOST_TURNS = 4
SHORT_TOKENS = 512  # in a prompt and its reply together
# A request waits this long before it takes a turn, since a slot often comes free meanwhile.
TURN_WAIT_S = 0.5
# A sequence generates this many tokens before it yields, so that every turn is of some use.
LEAST_SERVED_TOKENS = 16
# A resumed sequence may have had to recompute more than its last page. For each such row, it may
# generate this many more tokens before it yields to another paused sequence.
TOKENS_PER_REPEATED_ROW = 32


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
    """The slots of the request that holds most, if it or its owner has 2 more than the waiter."""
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


def is_short(submit: Submit) -> bool:
    return not submit.resumed and len(submit.prompt) + submit.max_tokens <= SHORT_TOKENS


def _has_had_its_turn(slot: Slot, waiter: Submit) -> bool:
    if slot.left <= min(waiter.max_tokens, ROWS_FOR_A_TURN):
        return False  # it will soon end, and sooner than the waiter would
    if slot.repeated < 0 and is_short(waiter):
        return True  # a short request may interrupt a sequence once, even in its prompt
    owed = TOKENS_PER_REPEATED_ROW * max(0, slot.repeated - PAGE_TOKENS) if waiter.resumed else 0
    return slot.served >= LEAST_SERVED_TOKENS + owed


def due_to_yield(
    slots: Sequence[Slot], shares: Shares, holder: Holder, waiter: Submit
) -> list[int]:
    """The slots that have had their turn. An owner that holds a slot takes only its own."""
    has_any = shares.by_owner[holder.owner] > 0
    return [
        index
        for index, slot in enumerate(slots)
        if (slot.owner == holder.owner or not has_any) and _has_had_its_turn(slot, waiter)
    ]
