"""Decides which of the sequences that have a slot get pages of the KV cache, and so may run."""

from bellpull.engine.kv_cache.manager import KVCacheManager
from bellpull.engine.sequence import Sequence


class Admission:
    def __init__(self, sequences: list[Sequence], kv_cache: KVCacheManager, slots: int) -> None:
        self._sequences = sequences
        self._kv_cache = kv_cache
        self._most_overtakes = slots
        self._overtakes = 0  # of the oldest sequence, while it waits for pages

    def admit_waiting(self) -> None:
        """Oldest first, so that a large request is not starved by small ones.

        A sequence that is well within its share of the pages may overtake, but the oldest is
        overtaken no more often than there are slots.
        """
        if self._kv_cache.running == len(self._sequences):
            return
        oldest, blocked, shares = self._sequences[0], None, None
        for sequence in self._sequences:
            if sequence.is_running or self.follows_a_sibling(sequence):
                continue
            if blocked is oldest and self._overtakes >= self._most_overtakes:
                return
            if blocked and not (shares := shares or self._kv_cache.shares()).has_claim(sequence):
                continue
            # One that was preempted with an output in flight must first learn that token.
            if sequence.next_output > len(sequence.tokens) or not self._kv_cache.admit(sequence):
                blocked = blocked or sequence
            elif blocked is oldest:
                self._overtakes += 1
            elif sequence is oldest:
                self._overtakes = 0
            shares = None  # pages may have changed hands

    def follows_a_sibling(self, sequence: Sequence) -> bool:
        """Whether an older reply to the same prompt is about to prefill it for both."""
        if not sequence.is_before_first_output:
            return False
        fresh = (s for s in self._sequences if s.is_before_first_output)
        return next(s for s in fresh if s.is_sibling_of(sequence)) is not sequence

    def followers_of(self, leader: Sequence) -> list[Sequence]:
        """The waiting replies that will take their first tokens from the leader's last row."""
        if not leader.is_before_first_output:
            return []
        waiting = (s for s in self._sequences if not s.is_running and s.is_before_first_output)
        return [s for s in waiting if s.is_sibling_of(leader)]
