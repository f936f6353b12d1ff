"""A sequence on an engine, and a window as the scheduler plans it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bellpull import _core
from bellpull_schemas.messages import Failure, Finish, Logprob, Sampling
from bellpull_schemas.pages import extend_chain

AttemptKey = tuple[str, int]  # gateway and attempt
TileKey = tuple[str, bytes]  # tenant, and the digest of the pixels
Rows = NDArray[np.float32]
Copies = list[tuple[int, int]]  # (from, to)


class State(Enum):
    WAITING = auto()  # has a slot, but no pages
    RUNNING = auto()
    DONE = auto()


class PromptTile(NamedTuple):
    """A square of an image, whose encoded rows stand in for the tokens from `start` to `end`."""

    start: int
    end: int
    key: TileKey


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    key: AttemptKey
    request: str
    choice: int
    tenant: str
    sampling: Sampling
    tokens: list[int]  # the prompt and all that was generated
    prompt_length: int
    limit: int  # the length at which it ends
    position: int  # of the next token to report
    slot: int
    spare: bool = False
    tiles: tuple[PromptTile, ...] = ()
    owner: str = ""
    prompt_index: int = 0
    resumed: bool = False  # it has had a slot before
    is_capped: bool = False  # `limit` is this engine's, and the request allows more
    first_length: int = 0  # of `tokens`, when it came here

    state: State = State.WAITING
    finish: Finish | None = None
    error: Failure | None = None
    next_draw: int = 0  # `position`, plus the draws that are in flight
    computed: int = 0  # tokens whose keys and values are stored, or will be by windows in flight
    pages: list[int] = field(default_factory=list)
    sliding_pages: list[int] = field(default_factory=list)  # -1 for those that it no longer sees
    recurrent_state: int = -1
    hashes: list[bytes] = field(default_factory=list)
    matched: int = 0  # tokens that it shared with an earlier sequence when it was admitted
    cached_tokens: int = 0
    preempted: bool = False  # and has not drawn since
    mask_at: int = -1  # the latest position whose mask has come
    masks_first_until: int = 0  # before this position, a row does not start without its mask
    late_masks: int = 0
    drafted: int = 0
    accepted: int = 0

    def __post_init__(self) -> None:
        self.next_draw, self.first_length = self.position, len(self.tokens)
        if self.sampling.grammar:
            self.masks_first_until = len(self.tokens) + 1  # compiling may take long

    @property
    def rows_left(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        """Whether it is past its prompt, and needs one row for each token."""
        return (
            self.state is State.RUNNING
            and self.rows_left <= 1
            and self.computed >= self.prompt_length
        )

    @property
    def before_first_draw(self) -> bool:
        return self.next_draw == self.prompt_length == len(self.tokens) == self.position

    @property
    def waits_for_mask(self) -> bool:
        return self.mask_at < len(self.tokens) < self.masks_first_until

    def is_sibling_of(self, other: "Sequence") -> bool:
        return self.request == other.request and self.prompt_index == other.prompt_index

    def extend_hashes(self) -> None:
        marks = [(tile.start, tile.key[1]) for tile in self.tiles]
        extend_chain(self.hashes, self.tenant, self.tokens, marks)


class Span(NamedTuple):
    sequence: Sequence
    start: int
    rows: int
    is_decode: bool
    drafts: tuple[int, ...] = ()  # the tokens of its last rows, which are only guesses

    @property
    def tokens(self) -> list[int]:
        end = self.start + self.rows - len(self.drafts)
        return [*self.sequence.tokens[self.start : end], *self.drafts]


class Draw(NamedTuple):
    sequence: Sequence
    row: int
    position: int
    is_scored: bool  # the token is given, and only its log-probability is wanted
    drafts: tuple[int, ...] = ()  # it counts only if these turn out to be the tokens before it


class Drawn(NamedTuple):
    token: int  # VOID if its mask came too late
    logprob: Logprob | None


VOID = -1


@dataclass(eq=False, slots=True)
class Plan:
    id: int
    group: int
    rows: int = 0
    decode_rows: int = 0  # one for each decoding sequence; their spans come first
    draft_rows: int = 0
    spans: list[Span] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    page_copies: Copies = field(default_factory=list)
    sliding_copies: Copies = field(default_factory=list)
    state_copies: Copies = field(default_factory=list)
    encoded: list[tuple[int, Rows]] = field(default_factory=list)  # with the first row of each
    masks: dict[int, _core.Mask] = field(default_factory=dict)  # by the draw's index
    fair_rows: int = 0  # the decode rows that it would have with even groups
    kept: list[tuple[Draw, Drawn]] = field(default_factory=list)  # set when it is committed

    @property
    def prompt_rows(self) -> int:
        return self.rows - self.decode_rows - self.draft_rows
