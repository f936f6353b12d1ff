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
        self._has_room = False  # a slot that is free, or that a spare sequence would give up
        self._has_free_slot = False
        self._busy = self._spare = 0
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
                self.slots[slot].busy, self.slots[slot].spare = True, False
        self._busy = [slot.busy for slot in self.slots].count(True)
        self._spare = [slot.spare for slot in self.slots].count(True)
        self._sum_up()

    def tick(self) -> None:
        self.silent_ticks += 1
        self._bookings = {
            slot: (uses, left - 1) for slot, (uses, left) in self._bookings.items() if left > 1
        }

    def takes(self, is_spare: bool) -> bool:
        return self._has_free_slot if is_spare else self._has_room

    def book(self, slot: int) -> Booking:
        """Even a spare's slot is not booked again before the engine has confirmed this."""
        booked = self.slots[slot]
        self._busy += not booked.busy
        self._spare -= booked.spare
        booked.busy, booked.spare = True, False
        self._sum_up()
        self._bookings[slot] = (booked.uses, BOOKING_TICKS)
        return Booking(slot, booked.uses)

    def forget(self, booking: Booking) -> None:
        """The slot stays busy here until the next snapshot says otherwise."""
        self._bookings.pop(booking.slot, None)

    def _sum_up(self) -> None:
        """These are read for every engine at every placement, so they are kept ready."""
        self.load = (self._busy - self._spare) / len(self.slots)
        self._has_room = self.load < 1 and not self.status.draining
        self._has_free_slot = self._has_room and self._busy < len(self.slots)
