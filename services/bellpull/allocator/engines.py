"""The allocator's picture of engines: their last snapshots, plus the bookings since."""

from typing import NamedTuple

from bellpull.allocator.policy import EngineKind, usable_kinds
from bellpull.allocator.shares import MOST_TURNS, ROWS_FOR_A_TURN, Holder, Shares
from bellpull_schemas.messages import Booking, Slot, Snapshot, Submit

# When no snapshot has shown a booking for this long, the engine is probed for it.
BOOKING_TICKS = 3


class _Booked(NamedTuple):
    uses: int
    tick: int
    holder: Holder | None  # None for a spare


class EngineView:
    def __init__(self, snapshot: Snapshot, shares: Shares) -> None:
        self.status = snapshot.status
        self.slots: list[Slot] = []
        self.fingerprint = snapshot.status.fingerprint
        self.load = 0.0  # the share of its slots that are busy, not counting spares
        self.has_free_slot = False
        self._busy = self._spare = 0
        self.prompt_token_s = self.free_in_s = 0.0
        self.in_sync = False  # whether `pages` has missed no snapshot
        self._serial = -1
        self.pages: set[int] = set()
        self._bookings: dict[int, _Booked] = {}  # by slot
        self._shares = shares
        self._holders: set[tuple[int, int, int]] = set()  # (slot, owner, request), for `shares`
        self.free_tokens = 0
        self._rows = snapshot.rows
        self.turns = float(MOST_TURNS)  # how many sequences the engine can afford to pause now

    @property
    def kind(self) -> EngineKind:
        status, adapters = self.status, frozenset(self.status.adapters.values())
        return EngineKind(self.fingerprint, status.longest, status.draining, adapters)

    def apply(self, snapshot: Snapshot, probed_tick: int) -> None:
        """A booking from before `probed_tick` that the snapshot does not show was lost."""
        if snapshot.serial <= self._serial:
            return
        if snapshot.reset:
            self.pages.clear()
        self.in_sync = snapshot.reset or (self.in_sync and snapshot.serial == self._serial + 1)
        self._serial = snapshot.serial
        self.pages.difference_update(snapshot.removed)
        self.pages.update(snapshot.added)
        self.status, self.slots = snapshot.status, snapshot.slots
        self.prompt_token_s, self.free_in_s = snapshot.prompt_token_s, snapshot.free_in_s
        self.turns = min(MOST_TURNS, self.turns + (snapshot.rows - self._rows) / ROWS_FOR_A_TURN)
        self._rows, self.free_tokens = snapshot.rows, snapshot.free_tokens
        for slot, booked in list(self._bookings.items()):
            if self.slots[slot].uses > booked.uses or booked.tick < probed_tick:
                del self._bookings[slot]
            else:
                self._mark(slot, booked.holder)
        self._busy = [slot.busy for slot in self.slots].count(True)
        self._spare = [slot.spare for slot in self.slots].count(True)
        self.set_holders({(n, s.owner, s.request) for n, s in enumerate(self.slots) if s.request})
        self._sum_up()

    def set_holders(self, holders: set[tuple[int, int, int]]) -> None:
        for _, owner, request in holders - self._holders:
            self._shares.add(owner, request, 1)
        for _, owner, request in self._holders - holders:
            self._shares.add(owner, request, -1)
        self._holders = holders

    def has_overdue_booking(self, tick: int) -> bool:
        return any(tick - booked.tick > BOOKING_TICKS for booked in self._bookings.values())

    def evictable(self) -> list[int]:
        return [n for n, slot in enumerate(self.slots) if slot.request and n not in self._bookings]

    def _mark(self, number: int, holder: Holder | None) -> None:
        slot = self.slots[number]
        slot.busy, slot.spare = True, False
        slot.owner, slot.request = holder or (0, 0)

    def book(self, number: int, holder: Holder | None, tick: int) -> Booking:
        """The slot is not booked again until a snapshot confirms this, even if a spare has it."""
        slot = self.slots[number]
        if evicts := bool(slot.request):
            self._holders.remove((number, slot.owner, slot.request))
            self._shares.add(slot.owner, slot.request, -1)
        if holder:
            self._holders.add((number, *holder))
            self._shares.add(*holder, 1)
        self._busy += not slot.busy
        self._spare -= slot.spare
        self._mark(number, holder)
        self._sum_up()
        self._bookings[number] = _Booked(slot.uses, tick, holder)
        return Booking(number, slot.uses, evicts)

    def forget(self, booking: Booking) -> None:
        """The slot stays busy here until the next snapshot says otherwise."""
        self._bookings.pop(booking.slot, None)

    def _sum_up(self) -> None:
        """Every placement reads `load` and `has_free_slot` of every engine, so they are stored."""
        self.load = (self._busy - self._spare) / len(self.slots)
        self.has_free_slot = self._busy < len(self.slots)


def with_room(engines: list[EngineView], is_spare: bool) -> list[EngineView]:
    """A spare (a reply made ahead) needs a free slot. Other sequences may also take a spare's."""
    if is_spare:
        return [view for view in engines if view.has_free_slot]
    return [view for view in engines if view.load < 1.0]


class Replicas:
    """The live engines of one model."""

    def __init__(self) -> None:
        self.engines: list[EngineView] = []
        self.shares = Shares()
        self._kinds: set[EngineKind] = set()

    def add(self, view: EngineView) -> None:
        self.engines.append(view)
        self.update_kinds()

    def remove(self, view: EngineView) -> None:
        view.set_holders(set())
        self.engines.remove(view)
        self.update_kinds()

    def update_kinds(self) -> None:
        self._kinds = {view.kind for view in self.engines}

    def usable(self, submit: Submit, waited_s: float) -> list[EngineView]:
        kinds = set(usable_kinds(self._kinds, submit, waited_s))
        if len(kinds) == len(self._kinds):
            return self.engines
        return [view for view in self.engines if view.kind in kinds]
