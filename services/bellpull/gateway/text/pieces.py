"""Tokenises a long text a piece at a time, with the same result as all at once.

The library takes hundreds of bytes for each character. No cut is safe for every tokenizer, so the
pieces overlap, and are joined where both have the same tokens, far from the edge of either.
In a model other than BPE, tokens may depend on a word's far end, so a word must end there too.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import BPE

from bellpull.gateway.errors import loggable_bad_request

# All in characters.
PIECE = 32 << 10
LONGEST_PIECE = 1 << 20
MARGIN = 512


class _Piece(NamedTuple):
    start: int
    end: int
    ids: list[int]
    starts: list[int]  # of the tokens, in the whole text
    words: list[int | None] | None  # which each token is part of; None for BPE

    def _span(self, start: int, end: int) -> slice:
        return slice(bisect_left(self.starts, start), bisect_left(self.starts, end))

    def between(self, start: int, end: int) -> tuple[list[int], list[int]]:
        span = self._span(start, end)
        return self.ids[span], self.starts[span]

    def may_join(self, start: int, end: int) -> bool:
        return self.words is None or len(set(self.words[self._span(start, end)])) > 1


def in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The batch calls let go of the GIL."""

    def encoded(start: int, length: int) -> _Piece:
        (found,) = tokenizer.encode_batch([text[start : start + length]], add_special_tokens=False)
        starts = [start + at for at, _ in found.offsets]
        words = None if isinstance(tokenizer.model, BPE) else found.word_ids
        return _Piece(start, start + length, found.ids, starts, words)

    if len(text) <= PIECE:
        yield tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return
    piece, done = encoded(0, PIECE), 0
    while piece.end < len(text):
        joint = (piece.end - 2 * MARGIN, piece.end - MARGIN)
        # At the start of a token, or a run of one character would be cut in other places.
        before = piece.between(piece.end - 4 * MARGIN, piece.end - 3 * MARGIN)[1]
        following = encoded(before[-1], PIECE) if before and piece.may_join(*joint) else None
        if following and piece.between(*joint) == following.between(*joint) != ([], []):
            yield piece.between(done, joint[0])[0]
            piece, done = following, joint[0]
        elif (length := 2 * (piece.end - piece.start)) <= LONGEST_PIECE:
            piece = encoded(piece.start, length)
        else:
            raise loggable_bad_request(
                f"the text has a run of over {LONGEST_PIECE} characters that cannot be tokenised "
                "in parts; put spaces or line breaks in it"
            )
    yield piece.between(done, len(text) + 1)[0]
