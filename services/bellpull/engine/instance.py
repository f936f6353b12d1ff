"""One loaded model at work: its scheduler and its executor, and what runs beside their windows.

It knows nothing of the bus. The service hands it placements and results, calls `step`, and
publishes what that returns.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from bellpull import _core
from bellpull.bus.base import Headers
from bellpull.engine.executor.links import message_bytes
from bellpull.engine.executor.watchdog import Watchdog
from bellpull.engine.grammar.masks import MaskMaker
from bellpull.engine.grammar.protocol import GrammarSetup
from bellpull.engine.images.queue import EncoderQueue, WantedTile
from bellpull.engine.intake import problem_of
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.observability.recorder import Recorder
from bellpull.engine.scheduler.batch import Batch, FinishedBatch
from bellpull.engine.scheduler.chunks import FEWEST_ROWS
from bellpull.engine.scheduler.groups import GroupChooser
from bellpull.engine.scheduler.image_cache import ImageCache
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.scheduler.speculation.speculator import Speculator
from bellpull.engine.sequence import AttemptKey, Sequence
from bellpull.engine.store.base import Store
from bellpull.engine.stored_pages import StoredPages
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas.window import WindowResult

# Closing a stuck pipeline, or freeing it, would wait for its threads for ever.
_never_freed: list[object] = []

log = logging.getLogger(__name__)


class StepOutput(NamedTuple):
    finished: list[FinishedBatch]
    records: list[tuple[Sequence, m.Record]]  # of the sequences that have ended
    wanted_tiles: list[WantedTile]


class Instance:
    def __init__(
        self,
        model: LoadedModel,
        status: m.EngineStatus,
        tracing: Tracing,
        wake: Callable[[], None],  # asks for a step soon, because a mask, image or draft is ready
        store: Store | None = None,
    ) -> None:
        self.model = model
        self.live: dict[AttemptKey, Sequence] = {}  # from `add` until its record is given out
        self._longest = status.longest
        self._ids = count(1)
        card, speculation, speculator = model.card, model.speculation, None
        if speculation and speculation.most and not card.vectors:
            if model.pools.states:
                most = min(speculation.most, _core.MAX_STATE_DRAFTS)
                speculation = replace(speculation, most=most)
            speculator = Speculator(speculation, model.warm_up, card.vocabulary, wake)
        images = ImageCache(card.vision)
        self.scheduler = scheduler = Scheduler(
            *(model.config, model.pools, model.eos_tokens, images, speculator),
            *(model.is_memory_short, model.suppressed_tokens),
            GroupChooser(model.warm_up) if model.remote else None,
        )
        setup = GrammarSetup(card.tokenizer, card.vocabulary, sorted(model.eos_tokens))
        self._masks = MaskMaker(setup, model.executor, scheduler, wake)
        self.encoder_queue = model.encoder and EncoderQueue(model.encoder, images, scheduler, wake)
        self.recorder = Recorder(model, status, scheduler, tracing)
        self.stored: StoredPages | None = None
        if store and not model.config.is_encoder:
            self.stored = StoredPages(store, model, status, scheduler, self.recorder, wake)
        self._status = status
        self._draft = speculation.draft.executor if speculation and speculation.draft else None
        parts = {"a stage": model.executor.is_stuck}
        if model.encoder:
            parts["the image encoder"] = model.encoder.is_stuck
        if self._draft:
            parts["the draft model"] = self._draft.is_stuck
        self.watchdog = Watchdog(parts)
        self.follow_stages()

    @property
    def has_work(self) -> bool:
        return bool(self.live) or (self.stored is not None and self.stored.is_writing)

    def follow_stages(self) -> None:
        """Adapts to the remote stages, and to their links, when they have all come."""
        if (remote := self.model.remote) is None:
            return
        config, bytes_per_s = self.model.config, remote.executor.bytes_per_s
        self._status.fingerprint = remote.fingerprint()
        rows = max(FEWEST_ROWS, message_bytes(bytes_per_s, config.stages) // remote.row_bytes)
        if rows < config.window_tokens:
            log.info("a window has %d prompt rows at most, or it would fill a link", rows)
        self.scheduler.planner.limit_window_tokens(min(rows, config.window_tokens))
        if self.stored:
            self.stored.follow_stages(remote.entry_bytes(), bytes_per_s)

    def add(self, submit: m.Submit, attempt: m.Attempt, slot: int, headers: Headers) -> Sequence:
        sequence = Sequence(next(self._ids), submit, attempt, slot, self._longest)
        self.live[sequence.key] = sequence
        self.scheduler.add(sequence)
        self._masks.add(sequence)
        self.recorder.begin(sequence, headers)
        if problem := problem_of(sequence, self.model.card, self._status):
            self.scheduler.end(sequence, "error", m.Failure("invalid_sequence", problem))
        elif sequence.position >= sequence.limit:
            self.scheduler.end(sequence, "length")
        elif self.stored:
            self.stored.add(sequence)
        return sequence

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """If their gateway did not ask for this, it submits them again."""
        for sequence in list(sequences):
            self.scheduler.end(sequence, "cancelled")

    def step(self, results: list[WindowResult]) -> StepOutput:
        """Takes in any finished windows, and starts all that can start now."""
        collected = self.model.executor.now()
        results = self.stored.take_own(results) if self.stored else results
        finished = [self.scheduler.commit(result, collected) for result in results]
        for sequence in self.scheduler.ended:
            self._masks.remove(sequence)
        started = self._submit_windows()
        # The stages are at work again, and the rest of this step overlaps with them.
        wanted_tiles = self.encoder_queue.feed() if self.encoder_queue else []
        for batch in finished:
            self.recorder.finished(batch)
        records = self._retire_ended() if self.scheduler.ended else []
        self.recorder.scheduled(started)
        if self.stored:
            self.stored.after_step(finished)
        return StepOutput(finished, records, wanted_tiles)

    def _submit_windows(self) -> list[Batch]:
        started = []
        for batch in self.scheduler.schedule():
            self.model.executor.submit(batch.window)
            self._masks.order_for(batch)
            started.append(batch)
        self._masks.send_orders()
        return started

    def _retire_ended(self) -> list[tuple[Sequence, m.Record]]:
        # A record counts its sequence's expert lookups, so it waits for those still in flight.
        held = self.scheduler.sequences_in_flight() if self.model.experts else ()
        return [self._retire(s) for s in list(self.scheduler.ended) if s not in held]

    def _retire(self, sequence: Sequence) -> tuple[Sequence, m.Record]:
        del self.live[sequence.key]
        self.scheduler.ended.remove(sequence)
        if self.stored:
            self.stored.end(sequence)
        return sequence, self.recorder.end(sequence)

    def tick(self) -> None:
        self._masks.tick()
        if self.encoder_queue:
            self.encoder_queue.tick()
        self.scheduler.choose_groups()
        self._status.groups = self.scheduler.slots.groups
        self.watchdog.tick()
        self.recorder.tick()

    def stop(self) -> list[tuple[Sequence, m.Record]]:
        """Ends every sequence, and forgets the windows in flight and the KV cache."""
        self.cancel(self.scheduler.sequences)
        for sequence in self.scheduler.ended:
            self._masks.remove(sequence)
        records = [self._retire(sequence) for sequence in list(self.scheduler.ended)]
        self.scheduler.start_over()
        if self.stored:
            self.stored.start_over()
        return records

    def close(self) -> None:
        self._masks.close()
        if self.watchdog.stuck_for(2):
            _never_freed.append(self)
            return
        for part in (self.encoder_queue, self._draft, self.model.executor):
            if part:
                part.close()
