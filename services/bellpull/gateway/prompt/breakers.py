"""Turns DRY's sequence breakers from strings into the runs of tokens that spell them."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.sampling import Breakers

LONGEST_TAIL = 20  # tokens


class _Spellings:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._all = [(token, tokenizer.bytes_of(token)) for token in range(vocabulary)]
        self._by_end: defaultdict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
        for entry in self._all:
            for end in {entry[1][-1:], entry[1][-2:]}:
                self._by_end[end].append(entry)
        self.holding = lru_cache(64)(self._holding)

    def _holding(self, text: bytes) -> list[int]:
        return [token for token, spelling in self._all if text in spelling]

    def ending(self, text: bytes) -> list[int]:
        return [token for token, own in self._by_end.get(text[-2:], ()) if own.endswith(text)]


_spellings = lru_cache(8)(_Spellings)


def breakers_for(tokenizer: Tokenizer, vocabulary: int, strings: Iterable[str]) -> list[Breakers]:
    """A string is inside one token, or begins at one token's end and goes on in the next ones.

    This goes through the whole vocabulary, so call it off the event loop.
    """
    spellings, whole = _spellings(tokenizer, vocabulary), set[int]()
    rests: defaultdict[str, set[str]] = defaultdict(set)  # by the beginning
    for text in filter(None, strings):
        whole.update(spellings.holding(text.encode()))
        for cut in range(1, len(text)):
            rests[text[:cut]].add(text[cut:])
    breakers = [Breakers(sorted(whole), [[]])] if whole else []
    for beginning in sorted(rests):
        if heads := spellings.ending(beginning.encode()):
            tails = (tokenizer.encode(rest, with_bos=False) for rest in sorted(rests[beginning]))
            breakers.append(Breakers(heads, [tail[:LONGEST_TAIL] for tail in tails]))
    return breakers
