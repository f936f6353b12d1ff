"""Estimates from which the allocator judges whether a full engine is worth waiting for."""

import math

from bellpull.engine.executor.local import Outcome
from bellpull.engine.observability.metrics import accepted_drafts
from bellpull.engine.sequence import Sequence

NEW_WEIGHT = 0.2
# In a smaller window, the cost of reading the weights would hide that of the rows.
PROMPT_ROWS = 32


def _average(old: float, new: float) -> float:
    return old + NEW_WEIGHT * (new - old) if old else new


class Outlook:
    def __init__(self) -> None:
        self.prompt_token_s = 0.0
        self._token_s = 0.0
        self._reply_tokens = 0.0  # of replies that ended before their limit

    def window(self, outcome: Outcome) -> None:
        plan, passages = outcome.plan, outcome.passages
        if plan.prompt_rows >= PROMPT_ROWS:
            slowest_s = max(passage.finished - passage.answered for passage in passages)
            self.prompt_token_s = _average(self.prompt_token_s, slowest_s / plan.rows)
        if plan.decode_rows:
            tokens_each = 1 + accepted_drafts(plan) / plan.decode_rows
            token_s = (outcome.collected - passages[0].rung) / tokens_each
            self._token_s = _average(self._token_s, token_s)

    def end(self, sequence: Sequence) -> None:
        if sequence.finish in ("stop", "cancelled"):
            length = len(sequence.tokens) - sequence.prompt_length
            self._reply_tokens = _average(self._reply_tokens, length)

    def free_in_s(self, sequences: list[Sequence]) -> float:
        """Until the nearest limit, or until the first of them is likely to stop by itself."""
        if not sequences:
            return 0.0
        by_chance = (self._reply_tokens or math.inf) / len(sequences)
        return min(
            s.rows_left * self.prompt_token_s + min(s.limit - s.position, by_chance) * self._token_s
            for s in sequences
        )
