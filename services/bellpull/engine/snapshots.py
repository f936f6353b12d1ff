"""Tells the allocator of an engine's slots, and of the changes to its prefix cache."""

from bellpull.bus.base import Bus
from bellpull.engine.instance import Instance
from bellpull_schemas import subjects
from bellpull_schemas.messages import EngineStatus, Probe, Snapshot
from bellpull_schemas.pages import PAGE_TOKENS, short_hash

MOST_PAGE_CHANGES = 8192  # in one snapshot; the rest follow in the next


class Snapshots:
    def __init__(self, bus: Bus, status: EngineStatus, instance: Instance) -> None:
        self._bus = bus
        self._status = status
        self._scheduler = instance.scheduler
        self._forecast = instance.recorder.forecast
        self._serial = 0
        self._starts_over = True
        self._published_slot_changes = 0

    def publish(self, probe: Probe | None = None) -> None:
        scheduler, pool = self._scheduler, self._scheduler.kv_cache.pool
        self._serial += 1
        changes = pool.take_changes(MOST_PAGE_CHANGES)
        snapshot = Snapshot(
            self._status,
            self._serial,
            scheduler.slots.all,
            added=[short_hash(page_hash) for page_hash, cached in changes if cached],
            removed=[short_hash(page_hash) for page_hash, cached in changes if not cached],
            reset=self._starts_over,
            prompt_token_s=self._forecast.prompt_token_s,
            free_in_s=self._forecast.free_in_s(scheduler.sequences),
            rows=scheduler.rows,
            free_tokens=pool.available * PAGE_TOKENS,
            probe=probe,
        )
        self._starts_over, self._published_slot_changes = False, scheduler.slots.changes
        self._bus.publish(subjects.ALLOCATOR, snapshot)

    def publish_if_slots_changed(self) -> None:
        if self._scheduler.slots.changes != self._published_slot_changes:
            self.publish()

    def publish_with_progress(self) -> None:
        for sequence in self._scheduler.sequences:
            self._scheduler.slots.note_progress(sequence)
        self.publish()

    def start_over(self) -> None:
        """Lists every cached page again, for an allocator that has missed a snapshot."""
        self._scheduler.kv_cache.pool.restart_changes()
        self._starts_over = True
        self.publish()
