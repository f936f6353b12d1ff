"""Carries a model's card from an engine to a gateway, a few small pieces at a time.

A tokenizer can be tens of megabytes. Sent at once, it would hold up heartbeats and tokens on a slow
link until the connection counts as dead, and the next try would end the same way. So the gateway
asks for a piece only when an earlier one has arrived, and the link sets the pace.
"""

from collections import deque

from bellpull_schemas import codec
from bellpull_schemas.cards import CardPiece, ModelCard

PIECE_BYTES = 64 << 10
PIECES_IN_FLIGHT = 8  # at 50 Mbit/s, other messages wait 0.08 s behind them
RETRY_TICKS = 8


def cut_card(card: ModelCard) -> list[CardPiece]:
    data = codec.encode(card)
    starts = range(0, len(data), PIECE_BYTES)
    return [
        CardPiece(card.digest, index, len(starts), data[start : start + PIECE_BYTES])
        for index, start in enumerate(starts)
    ]


class CardFetch:
    """The pieces of one card, which may come from any of the engines that have it."""

    def __init__(self) -> None:
        self._count: int | None = None  # the first piece tells it
        self._pieces: dict[int, bytes] = {}
        self._unasked = deque([0])
        self._asked: set[int] = set()
        self._quiet_ticks = 0

    def take_wanted(self) -> list[int]:
        """The pieces to ask for now."""
        room = min(PIECES_IN_FLIGHT - len(self._asked), len(self._unasked))
        wanted = [self._unasked.popleft() for _ in range(room)]
        self._asked.update(wanted)
        return wanted

    def add(self, piece: CardPiece) -> bytes | None:
        """Returns the encoded card if this piece was the last to be missing."""
        if piece.index not in self._asked:
            return None
        if self._count is None:
            self._count = piece.count
            self._unasked.extend(range(1, piece.count))
        self._asked.remove(piece.index)
        self._pieces[piece.index] = piece.data
        self._quiet_ticks = 0
        if self._asked or self._unasked:
            return None
        return b"".join(self._pieces[index] for index in range(self._count))

    def tick(self) -> None:
        """After a silence, what was asked for counts as lost, and is wanted again."""
        self._quiet_ticks += 1
        if self._quiet_ticks >= RETRY_TICKS:
            self._unasked.extendleft(sorted(self._asked, reverse=True))
            self._asked.clear()
            self._quiet_ticks = 0
