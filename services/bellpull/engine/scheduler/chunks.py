"""How many prefill rows a window takes: on several stages, and beside running streams."""

import math

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.batch import Batch
from bellpull_schemas.pages import PAGE_TOKENS

SHARE_OF_WINDOW = 4  # a chunk takes at most one in so many of a window's rows
FEWEST_ROWS = 8  # so that a prompt always moves
# Chunks are sized to keep the gap between a running stream's tokens at GAP_S, or for a slow model
# at GAP_WINDOWS of its decode windows.
GAP_S = 0.09
GAP_WINDOWS = 3
# At this position, a row's attention is taken to cost as much as the rest of the row. An error
# does little harm, since each chunk is timed and the next lies just behind it.
EVEN_POSITION = 2048
FEWEST_PIPELINED_ROWS = 64  # below this, the prefill kernels lose more than the pipeline gains
NEW_WEIGHT = 0.5  # of the latest window, in the moving averages


def _row_work(position: float) -> float:
    """In units of a row at position 0."""
    return 1 + position / EVEN_POSITION


def _work(batch: Batch) -> float:
    return sum(span.rows * _row_work(span.position + span.rows / 2) for span in batch.window.spans)


def pipelined_rows(config: SchedulerConfig, prompt_rows: int) -> int:
    """The chunk with which so many rows are through all the stages soonest.

    Stages idle for a chunk's time at each end, and every chunk reads the weights once more. The
    time is (rows / chunk + stages - 1) * (overhead + chunk), and this is its minimum.
    """
    if config.stages == 1 or not config.overhead_rows:
        return config.window_tokens
    best = math.sqrt(prompt_rows * config.overhead_rows / (config.stages - 1))
    return max(FEWEST_PIPELINED_ROWS, PAGE_TOKENS * round(best / PAGE_TOKENS))


class ChunkSizer:
    def __init__(self, window_tokens: int) -> None:
        self.decode_s = 0.0  # what a window without prefill rows has lately taken; 0 if unknown
        self._most = max(1, window_tokens // SHARE_OF_WINDOW)
        self._work_s = 0.0  # what a unit of work has lately taken, in windows with a chunk

    def learn(self, batch: Batch, seconds: float) -> None:
        if not batch.prefill_rows:
            self.decode_s = _average(self.decode_s, seconds)
        elif batch.prefill_rows >= FEWEST_ROWS:
            self._work_s = _average(self._work_s, seconds / _work(batch))

    def rows(self, batch: Batch, position: int) -> int:
        """For a prompt that has come to `position`, beside the rows that the batch has."""
        if not self._work_s:
            return self._most
        work = max(GAP_S, GAP_WINDOWS * self.decode_s) / self._work_s - _work(batch)
        return min(self._most, max(FEWEST_ROWS, int(work / _row_work(position))))


def _average(old: float, new: float) -> float:
    return old + NEW_WEIGHT * (new - old) if old else new
