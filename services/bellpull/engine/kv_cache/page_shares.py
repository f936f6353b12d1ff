"""Fair shares of the KV pool: equal among owners, and among each owner's requests."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.sequence import Sequence


class PageShares:
    """The shares at one moment. They matter only when the pool is full."""

    def __init__(self, by_rank: list[Sequence], pool_size: int) -> None:
        self._sequences = [sequence for sequence in by_rank if not sequence.submit.spare]
        self._pool_size = pool_size
        self._held: Counter[str] = Counter()  # by request; a shared page counts for each holder
        self._requests: defaultdict[str, set[str]] = defaultdict(set)  # by owner
        for sequence in self._sequences:
            self._held[sequence.submit.request] += len(sequence.kv.pages)
            self._requests[sequence.submit.owner].add(sequence.submit.request)

    def _share(self, sequence: Sequence) -> float:
        return self._pool_size / len(self._requests) / len(self._requests[sequence.submit.owner])

    def has_claim(self, waiting: Sequence) -> bool:
        """Whether a waiting sequence may take pages from requests that are over their share.

        It may want half of its own share at most, or it would soon be preempted in its turn.
        """
        if waiting.submit.spare:
            return False
        wanted = self._held[waiting.submit.request] + pages_for(len(waiting.tokens))
        return wanted <= self._share(waiting) / 2

    def over_share(self, oldest: Sequence | None = None) -> Iterator[Sequence]:
        """The sequences to preempt for every request to be within its share, youngest first.

        None is older than `oldest`. The oldest of all is never among them, so it always finishes.
        """
        held = self._held.copy()
        first = max(1, self._sequences.index(oldest) if oldest else 0)
        for sequence in reversed(self._sequences[first:]):
            request = sequence.submit.request
            if sequence.is_running and held[request] > self._share(sequence):
                held[request] -= len(sequence.kv.pages)
                yield sequence
