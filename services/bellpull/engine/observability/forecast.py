"""Estimates from which the allocator judges whether a full engine is worth waiting for."""

import math

from bellpull.engine.scheduler.batch import FinishedBatch
from bellpull.engine.sequence import Sequence

NEW_WEIGHT = 0.2  # of the latest value, in the moving averages
# In a window with fewer prefill rows, the cost of reading the weights would hide that of the rows.
PREFILL_ROWS = 32


def _average(old: float, new: float) -> float:
    return old + NEW_WEIGHT * (new - old) if old else new


class Forecast:
    def __init__(self) -> None:
        self.prompt_token_s = 0.0
        self._token_s = 0.0  # between two tokens of a decoding sequence
        self._reply_tokens = 0.0  # the length of replies that ended before their limit

    def observe(self, finished: FinishedBatch) -> None:
        batch, timings = finished.batch, finished.result.timings
        if batch.prefill_rows >= PREFILL_ROWS:
            slowest_s = max(timing.finished - timing.answered for timing in timings)
            self.prompt_token_s = _average(self.prompt_token_s, slowest_s / batch.rows)
        if batch.decode_rows:
            began = timings[0].answered if batch.is_ahead else finished.result.submitted
            tokens_each = 1 + len(finished.accepted) / batch.decode_rows
            self._token_s = _average(self._token_s, (finished.collected - began) / tokens_each)

    def learn_length(self, ended: Sequence) -> None:
        if ended.finish in ("stop", "cancelled"):
            length = len(ended.tokens) - ended.prompt_length
            self._reply_tokens = _average(self._reply_tokens, length)

    def free_in_s(self, sequences: list[Sequence]) -> float:
        """Until the first of them reaches its limit, or is likely to stop by itself."""
        if not sequences:
            return 0.0
        by_chance = (self._reply_tokens or math.inf) / len(sequences)
        return min(
            s.rows_left * self.prompt_token_s + min(s.limit - s.position, by_chance) * self._token_s
            for s in sequences
        )
