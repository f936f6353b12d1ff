"""Tokenises a long text a chunk at a time, with the same result as all at once.

The library takes hundreds of bytes for each character. No cut is safe for every tokenizer, so the
chunks overlap, and are joined where both have the same tokens, far from the edge of either.
In a model other than BPE, tokens may depend on a word's far end, so a word must end there too.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import BPE

from bellpull.gateway.errors import loggable_bad_request

# All in characters.
CHUNK = 32 << 10
MAX_CHUNK = 1 << 20
MARGIN = 512


class _Chunk(NamedTuple):
    start: int
    end: int
    ids: list[int]
    starts: list[int]  # of the tokens, in the whole text
    words: list[int | None] | None  # each token's word; None for BPE

    def _span(self, start: int, end: int) -> slice:
        return slice(bisect_left(self.starts, start), bisect_left(self.starts, end))

    def between(self, start: int, end: int) -> tuple[list[int], list[int]]:
        span = self._span(start, end)
        return self.ids[span], self.starts[span]

    def may_join(self, start: int, end: int) -> bool:
        return self.words is None or len(set(self.words[self._span(start, end)])) > 1


def encode_in_chunks(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """It uses the library's batch calls, since only those release the GIL."""

    def encoded(start: int, length: int) -> _Chunk:
        (found,) = tokenizer.encode_batch([text[start : start + length]], add_special_tokens=False)
        starts = [start + at for at, _ in found.offsets]
        words = None if isinstance(tokenizer.model, BPE) else found.word_ids
        return _Chunk(start, start + length, found.ids, starts, words)

    if len(text) <= CHUNK:
        yield tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return
    chunk, done = encoded(0, CHUNK), 0
    while chunk.end < len(text):
        overlap = (chunk.end - 2 * MARGIN, chunk.end - MARGIN)
        # The next chunk starts where a token does, or a run of one character would split otherwise.
        before = chunk.between(chunk.end - 4 * MARGIN, chunk.end - 3 * MARGIN)[1]
        following = encoded(before[-1], CHUNK) if before and chunk.may_join(*overlap) else None
        if following and chunk.between(*overlap) == following.between(*overlap) != ([], []):
            yield chunk.between(done, overlap[0])[0]
            chunk, done = following, overlap[0]
        elif (length := 2 * (chunk.end - chunk.start)) <= MAX_CHUNK:
            chunk = encoded(chunk.start, length)
        else:
            raise loggable_bad_request(
                f"the text has a run of over {MAX_CHUNK} characters that cannot be tokenised "
                "in parts; put spaces or line breaks in it"
            )
    yield chunk.between(done, len(text) + 1)[0]
