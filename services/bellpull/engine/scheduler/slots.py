"""An engine's slots and their groups, in the form in which the allocator hears of them."""

from collections.abc import Collection

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.sequence import Sequence
from bellpull_schemas.groups import group_of, slots_of
from bellpull_schemas.messages import Booking, Slot
from bellpull_schemas.pages import short_id


class Slots:
    def __init__(self, config: SchedulerConfig) -> None:
        self.all = [Slot() for _ in range(config.slots)]
        self.groups = config.groups
        self.changes = 0  # how often any slot has been occupied or vacated
        self.regroups = 0
        self._busy_by_group = [0] * config.groups
        self._may_regroup = config.regroup

    def group_of(self, slot: int) -> int:
        return group_of(slot, len(self.all), self.groups)

    def slots_of(self, group: int) -> range:
        return slots_of(group, len(self.all), self.groups)

    def divide_into(self, groups: int) -> None:
        """Regrouping then evens them out."""
        self.groups = groups
        spans = map(self.slots_of, range(groups))
        self._busy_by_group = [sum(self.all[slot].busy for slot in span) for span in spans]

    def honours(self, booking: Booking, is_for_spare: bool) -> bool:
        """Whether the allocator made this booking from a view of the slot that still holds."""
        if booking.slot >= len(self.all):
            return False
        slot = self.all[booking.slot]
        gives_way = (slot.spare or booking.evicts) and not is_for_spare
        return slot.uses == booking.uses and (not slot.busy or gives_way)

    def occupy(self, sequence: Sequence) -> None:
        slot, submit = self.all[sequence.slot], sequence.submit
        if slot.busy:
            raise AssertionError(f"slot {sequence.slot} is booked twice")
        slot.busy, slot.spare = True, submit.spare
        slot.uses += 1
        if not submit.spare:
            slot.owner, slot.request = short_id(submit.owner), short_id(submit.request)
        self.note_progress(sequence)
        self._busy_by_group[self.group_of(sequence.slot)] += 1
        self.changes += 1

    def note_progress(self, sequence: Sequence) -> None:
        """Writes into its slot the counts by which the allocator gives turns."""
        slot = self.all[sequence.slot]
        brought = sequence.prompt_length + len(sequence.attempt.generated)
        slot.left = sequence.limit - sequence.position
        slot.served = len(sequence.tokens) - brought
        recomputed = max(0, brought - sequence.kv.cached_tokens)
        slot.repeated = recomputed if sequence.submit.resumed else -1

    def vacate(self, sequence: Sequence) -> None:
        slot = self.all[sequence.slot]
        slot.busy = slot.spare = False
        slot.owner = slot.request = slot.served = slot.left = 0
        self._busy_by_group[self.group_of(sequence.slot)] -= 1
        self.changes += 1
        slot.last_used = self.changes

    @property
    def needs_regroup(self) -> bool:
        return self._may_regroup and max(self._busy_by_group) > min(self._busy_by_group) + 1

    def regroup(self, sequences: list[Sequence], in_flight: Collection[Sequence]) -> None:
        """Evens the groups out. Pages belong to the engine, so a move changes only the slot."""
        busy = self._busy_by_group
        for sequence in reversed(sequences):
            if busy[self.group_of(sequence.slot)] > min(busy) + 1 and sequence not in in_flight:
                quietest = self.slots_of(busy.index(min(busy)))
                self.vacate(sequence)
                sequence.slot = next(n for n in quietest if not self.all[n].busy)
                self.occupy(sequence)
                self.regroups += 1
