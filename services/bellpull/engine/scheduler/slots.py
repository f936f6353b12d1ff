"""An engine's slots and their groups."""

from collections.abc import Callable
from itertools import count

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.sequence import Sequence
from bellpull_schemas.messages import Booking, Slot
from bellpull_schemas.pages import short_id


class Slots:
    def __init__(self, config: SchedulerConfig) -> None:
        self.all = [Slot() for _ in range(config.slots)]
        self._groups = config.groups
        self._group_size = config.slots // config.groups
        self._clock = count(1)

    def group_of(self, slot: int) -> int:
        return slot // self._group_size

    def honours(self, booking: Booking, is_for_spare: bool) -> bool:
        if booking.slot >= len(self.all):
            return False
        slot = self.all[booking.slot]
        gives_way = (slot.spare or booking.evicts) and not is_for_spare
        return slot.uses == booking.uses and (not slot.busy or gives_way)

    def occupy(self, sequence: Sequence) -> None:
        slot = self.all[sequence.slot]
        if slot.busy:
            raise AssertionError(f"slot {sequence.slot} is booked twice")
        slot.busy, slot.spare = True, sequence.spare
        slot.uses += 1
        if not sequence.spare:
            slot.owner, slot.request = short_id(sequence.owner), short_id(sequence.request)
        self.measure(sequence)

    def measure(self, sequence: Sequence) -> None:
        """Notes in its slot what the allocator needs to give turns."""
        slot, first = self.all[sequence.slot], sequence.first_length
        slot.left = sequence.limit - sequence.position
        slot.served = len(sequence.tokens) - first
        slot.repeated = max(0, first - sequence.cached_tokens) if sequence.resumed else -1

    def vacate(self, sequence: Sequence) -> None:
        slot = self.all[sequence.slot]
        slot.busy = slot.spare = False
        slot.owner = slot.request = slot.served = slot.left = 0
        slot.last_used = next(self._clock)

    def regroup(self, sequences: list[Sequence], flying: Callable[[], set[Sequence]]) -> int:
        """Evens the groups out, and counts the moves. Pages belong to the engine, so they stay."""
        size, moves = self._group_size, 0
        while True:
            busy = [0] * self._groups
            for sequence in sequences:
                busy[self.group_of(sequence.slot)] += 1
            quietest = busy.index(min(busy))
            crowded = [s for s in sequences if busy[self.group_of(s.slot)] > min(busy) + 1]
            if not crowded:
                return moves
            held = flying()
            mover = next((s for s in reversed(crowded) if s not in held), None)
            if mover is None:
                return moves
            self.vacate(mover)
            slots = range(quietest * size, (quietest + 1) * size)
            mover.slot = next(slot for slot in slots if not self.all[slot].busy)
            self.occupy(mover)
            moves += 1
