"""Turns DRY's sequence breakers from strings into the runs of tokens that spell them."""

from collections.abc import Iterable
from functools import lru_cache

from bellpull.gateway.text.tokenizer import Tokenizer

LONGEST_TAIL = 20  # tokens


def breakers_for(tokenizer: Tokenizer, vocabulary: int, strings: Iterable[str]) -> list[list[int]]:
    """A string that is new takes a pass over the vocabulary, so call this off the event loop."""
    runs = {run for text in strings if text for run in _runs(tokenizer, vocabulary, text)}
    return [list(run) for run in sorted(runs)]


@lru_cache(maxsize=256)
def _runs(tokenizer: Tokenizer, vocabulary: int, text: str) -> list[tuple[int, ...]]:
    """Each token that contains the text, and each that ends with its beginning, with the rest."""
    whole = text.encode()
    tails = {
        text[:cut].encode(): tokenizer.encode(text[cut:], with_bos=False)[:LONGEST_TAIL]
        for cut in range(1, len(text))
    }
    heads = tuple(tails)
    runs: list[tuple[int, ...]] = []
    for token in range(vocabulary):
        spelling = tokenizer.bytes_of(token)
        if whole in spelling:
            runs.append((token,))
        elif spelling.endswith(heads):
            runs += [(token, *tails[head]) for head in heads if spelling.endswith(head)]
    return runs
