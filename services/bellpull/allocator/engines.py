"""The allocator's picture of one engine: its last snapshot, plus bookings that it has not seen."""

from bisect import bisect_left

from bellpull_schemas.messages import Booking, Slot, Snapshot
from bellpull_schemas.pages import PAGE_TOKENS

# After this long without an answer, the placement was lost.
BOOKING_TICKS = 4


class EngineView:
    def __init__(self, snapshot: Snapshot) -> None:
        self.status = snapshot.status
        self.slots: list[Slot] = []
        self.busy = 0
        self.prompt_token_s = self.free_in_s = 0.0
        self.silent_ticks = 0
        self.in_sync = False  # whether `_pages` has missed no snapshot
        self._serial = -1
        self._pages: set[int] = set()
        self._bookings: dict[int, tuple[int, int]] = {}  # slot: (uses, ticks left)

    def apply(self, snapshot: Snapshot) -> None:
        if snapshot.serial <= self._serial:
            return
        if snapshot.reset:
            self._pages.clear()
        self.in_sync = snapshot.reset or (self.in_sync and snapshot.serial == self._serial + 1)
        self._serial = snapshot.serial
        self._pages.difference_update(snapshot.removed)
        self._pages.update(snapshot.added)
        self.status, self.slots, self.silent_ticks = snapshot.status, snapshot.slots, 0
        self.prompt_token_s, self.free_in_s = snapshot.prompt_token_s, snapshot.free_in_s
        for slot, (uses, _) in list(self._bookings.items()):
            if self.slots[slot].uses > uses:
                del self._bookings[slot]
            else:
                self.slots[slot].busy = True
        self.busy = sum(slot.busy for slot in self.slots)

    def tick(self) -> None:
        self.silent_ticks += 1
        self._bookings = {
            slot: (uses, left - 1) for slot, (uses, left) in self._bookings.items() if left > 1
        }

    def book(self, slot: int) -> Booking:
        self.slots[slot].busy = True
        self.busy += 1
        self._bookings[slot] = (self.slots[slot].uses, BOOKING_TICKS)
        return Booking(slot, self.slots[slot].uses)

    def forget(self, booking: Booking) -> None:
        """The slot stays busy here until the next snapshot says otherwise."""
        self._bookings.pop(booking.slot, None)

    @property
    def has_room(self) -> bool:
        return self.busy < len(self.slots) and not self.status.draining

    def held_tokens(self, page_hashes: list[int]) -> int:
        if not page_hashes or page_hashes[0] not in self._pages:
            return 0
        # Engines evict a chain from its end, so the held pages are a prefix of it.
        return PAGE_TOKENS * bisect_left(page_hashes, True, key=lambda h: h not in self._pages)
