"""Fair shares of the KV pool: equal among owners, and among each owner's requests."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from bellpull.engine.kv_cache.pages import PagePool, pages_for
from bellpull.engine.sequence import Sequence, State


class PageShares:
    """At one moment. They count only when the pool is full."""

    def __init__(self, by_rank: list[Sequence], pool: PagePool) -> None:
        self._sequences = [sequence for sequence in by_rank if not sequence.spare]
        self._pool = pool
        self._held: Counter[str] = Counter()  # by request; a shared page counts for each holder
        self._requests: defaultdict[str, set[str]] = defaultdict(set)  # by owner
        for sequence in self._sequences:
            self._held[sequence.request] += len(sequence.pages)
            self._requests[sequence.owner].add(sequence.request)

    def _share(self, sequence: Sequence) -> float:
        return self._pool.size / len(self._requests) / len(self._requests[sequence.owner])

    def is_modest(self, waiting: Sequence) -> bool:
        """Half a share leaves it room to grow, so that it is not the next to be preempted."""
        wanted = self._held[waiting.request] + pages_for(len(waiting.tokens))
        return wanted <= self._share(waiting) / 2

    def over_share(self, oldest: Sequence | None = None) -> Iterator[Sequence]:
        """Those that must go for every request to be within its share, the youngest first.

        It looks back as far as `oldest`, but never to the oldest of all, which so always finishes.
        """
        held = self._held.copy()
        first = max(1, self._sequences.index(oldest) if oldest else 0)
        for sequence in reversed(self._sequences[first:]):
            if sequence.state is State.RUNNING and held[sequence.request] > self._share(sequence):
                held[sequence.request] -= len(sequence.pages)
                yield sequence
