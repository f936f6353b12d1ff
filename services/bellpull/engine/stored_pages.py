"""An instance's use of its store: when pages are read, when they are written, and how fast."""

import logging
from collections.abc import Callable

from bellpull.engine.executor.links import BACKLOG_S, MOST_MESSAGE_BYTES
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.observability.recorder import Recorder
from bellpull.engine.scheduler.batch import FinishedBatch
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Sequence
from bellpull.engine.store.base import Store
from bellpull.engine.store.reader import StoreReader
from bellpull.engine.store.transfers import TRANSFER, Transfers
from bellpull.engine.store.writer import StoreWriter
from bellpull_schemas.messages import EngineStatus
from bellpull_schemas.window import Pool, WindowResult

log = logging.getLogger(__name__)


class StoredPages:
    def __init__(
        self,
        store: Store,
        model: LoadedModel,
        status: EngineStatus,
        scheduler: Scheduler,
        recorder: Recorder,
        wake: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._transfers = Transfers(model.executor, scheduler.kv_cache, status, model.entry_bytes)
        rows, timings = max(model.warm_up, key=lambda window: window[0])
        first_token_s = max(timing.finished - timing.received for timing in timings) / rows

        def on_read(sequence: Sequence, tokens: int, was_in_vain: bool) -> None:
            recorder.pages_read(sequence, tokens, was_in_vain)
            wake()

        def prompt_token_s() -> float:
            return recorder.forecast.prompt_token_s or first_token_s

        self._reader = StoreReader(store, self._transfers, scheduler, prompt_token_s, on_read)
        self._writer = StoreWriter(store, self._transfers, recorder.pages_written)
        self._is_on = True

    @property
    def is_writing(self) -> bool:
        return self._writer.is_busy

    def follow_stages(self, entry_bytes: dict[Pool, list[int]], bytes_per_s: float) -> None:
        """Entries travel to and from remote stages whole, on the links that heartbeats share."""
        transfers = self._transfers
        transfers.entry_bytes = entry_bytes
        in_flight = int(min(2 * MOST_MESSAGE_BYTES, bytes_per_s * BACKLOG_S))
        transfers.limit(in_flight)
        transfers.link_byte_s = 1 / bytes_per_s
        largest = max(map(transfers.size, Pool))
        self._is_on = largest <= in_flight
        if not self._is_on:
            log.warning(
                "no pages are stored: a page or a state of %.1f MiB is too much for one message "
                "to a remote stage, on a link of %.0f MB/s",
                *(largest / 2**20, bytes_per_s / 1e6),
            )

    def add(self, sequence: Sequence) -> None:
        if self._is_on:
            self._reader.add(sequence)

    def take_own(self, results: list[WindowResult]) -> list[WindowResult]:
        """Returns the results that are the scheduler's."""
        for result in results:
            if result.id == TRANSFER:
                self._transfers.finish(result)
                self._recorder.transferred(result)
        return [result for result in results if result.id != TRANSFER]

    def after_step(self, finished: list[FinishedBatch]) -> None:
        self._reader.start_reads()
        for each in finished:
            self._writer.earn(max(t.finished - t.answered for t in each.result.timings))
        # A prompt is written at once, so that a reply that fails over need not compute it again.
        for batch in (each.batch for each in finished if each.batch.prefill_rows and self._is_on):
            for sequence in set(batch.recipients).intersection(
                batch.sequences[batch.decode_rows :]
            ):
                if sequence.is_decoding and not sequence.finish:
                    self._writer.save(sequence)

    def end(self, sequence: Sequence) -> None:
        self._reader.remove(sequence)
        if self._is_on:
            self._writer.save(sequence)

    def start_over(self) -> None:
        """Once all sequences have ended. The windows in flight are lost, or nobody waits."""
        self._writer.stop()
        self._transfers.start_over()
