"""A sequence on an engine, and a window as the scheduler plans it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from bellpull_schemas.messages import Finish, Logprob, Sampling

AttemptKey = tuple[str, int]  # gateway and attempt


class State(Enum):
    WAITING = auto()  # has a slot, but no pages
    RUNNING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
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

    state: State = State.WAITING
    finish: Finish | None = None
    next_draw: int = 0  # `position`, plus the draws that are in flight
    computed: int = 0  # tokens whose keys and values are stored, or will be by windows in flight
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    cached_tokens: int = 0
    preempted: bool = False  # and has not drawn since

    def __post_init__(self) -> None:
        self.next_draw = self.position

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

    def is_sibling_of(self, other: "Sequence") -> bool:
        return self.request == other.request and self.key[0] == other.key[0]


class Span(NamedTuple):
    sequence: Sequence
    start: int
    rows: int
    is_decode: bool


class Draw(NamedTuple):
    sequence: Sequence
    row: int
    position: int
    is_scored: bool  # the token is given, and only its log-probability is wanted


class Drawn(NamedTuple):
    token: int
    logprob: Logprob | None


@dataclass(eq=False, slots=True)
class Plan:
    id: int
    group: int
    rows: int = 0
    decode_rows: int = 0
    spans: list[Span] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    fair_rows: int = 0  # the decode rows that it would have with even groups
