"""The allocator's picture of one engine: its last snapshot, plus bookings that it has not seen."""

from bellpull_schemas.messages import Booking, Slot, Snapshot

# After this long without an answer, the placement was lost.
BOOKING_TICKS = 4


class EngineView:
    def __init__(self, snapshot: Snapshot) -> None:
        self.status = snapshot.status
        self.slots: list[Slot] = []
        self.fingerprint = snapshot.status.fingerprint
        self.load = 0.0
        self.has_room = False
        self._busy = 0
        self.prompt_token_s = self.free_in_s = 0.0
        self.silent_ticks = 0
        self.in_sync = False  # whether `pages` has missed no snapshot
        self._serial = -1
        self.pages: set[int] = set()
        self._bookings: dict[int, tuple[int, int]] = {}  # slot: (uses, ticks left)

    def apply(self, snapshot: Snapshot) -> None:
        if snapshot.serial <= self._serial:
            return
        if snapshot.reset:
            self.pages.clear()
        self.in_sync = snapshot.reset or (self.in_sync and snapshot.serial == self._serial + 1)
        self._serial = snapshot.serial
        self.pages.difference_update(snapshot.removed)
        self.pages.update(snapshot.added)
        self.status, self.slots, self.silent_ticks = snapshot.status, snapshot.slots, 0
        self.prompt_token_s, self.free_in_s = snapshot.prompt_token_s, snapshot.free_in_s
        for slot, (uses, _) in list(self._bookings.items()):
            if self.slots[slot].uses > uses:
                del self._bookings[slot]
            else:
                self.slots[slot].busy = True
        self._count([slot.busy for slot in self.slots].count(True))

    def tick(self) -> None:
        self.silent_ticks += 1
        self._bookings = {
            slot: (uses, left - 1) for slot, (uses, left) in self._bookings.items() if left > 1
        }

    def book(self, slot: int) -> Booking:
        self.slots[slot].busy = True
        self._count(self._busy + 1)
        self._bookings[slot] = (self.slots[slot].uses, BOOKING_TICKS)
        return Booking(slot, self.slots[slot].uses)

    def forget(self, booking: Booking) -> None:
        """The slot stays busy here until the next snapshot says otherwise."""
        self._bookings.pop(booking.slot, None)

    def _count(self, busy: int) -> None:
        """These are read for every engine at every placement, so they are kept ready."""
        self._busy = busy
        self.load = busy / len(self.slots)
        self.has_room = busy < len(self.slots) and not self.status.draining
