"""The contract between an engine's scheduler and its core: Window in, WindowResult out.

Both are plain data that survives msgpack. The core remembers each sequence's tokens, page tables
and sampling settings, so a window carries only what has changed since the one before it. Every
stage takes windows in the order of their submission.
"""

from enum import IntEnum

from msgspec import Struct

from bellpull_schemas.messages import Failure, Logprob, Lookups
from bellpull_schemas.sampling import Sampling

# In `Window.tokens`: the token that an earlier window sampled for this sequence and position. With
# it, a window can be submitted before the result of the one before it has come back.
SAMPLED = -1
# In `WindowResult.tokens`: nothing was sampled, because the grammar's mask came too late.
NO_TOKEN = -1


class Pool(IntEnum):
    """A kind of per-sequence memory. A sequence has one table of entries for each."""

    PAGES = 0  # entry i holds the keys and values from position i * PAGE_TOKENS
    SLIDING_PAGES = 1  # the same for sliding-window layers; -1 where no row looks any more
    STATES = 2  # one entry: the state of the recurrent layers


class Grid(Struct, array_like=True, gc=False):
    """Consecutive tokens that are the patches of an image, for the layers that treat those apart.

    They come row by row, in squares of `block` by `block`, each of which is row by row too.
    """

    position: int
    height: int
    width: int
    block: int = 1


class NewSequence(Struct, array_like=True):
    """A sequence that this window and later ones may name. Its tables start empty."""

    id: int
    tokens: list[int]  # those known so far, for the penalties; rows add the later ones
    prompt_length: int
    # None for a further reply to the prompt of the sequence that is listed before it. It has that
    # one's settings, and its `tokens` leave the prompt out.
    sampling: Sampling | None
    choice: int = 0  # which of its request's `n` replies it is; a part of the seed
    adapters: list[tuple[int, float]] = []  # the number of each, and its scale
    grids: list[Grid] = []  # in the order of their positions


class TableEdit(Struct, array_like=True):
    """Overwrites a sequence's table from index `first` on. The table grows, and never shrinks."""

    sequence: int
    pool: Pool
    first: int
    entries: list[int]


class Copy(Struct, array_like=True, gc=False):
    """Copies the contents of one entry of a pool into another."""

    pool: Pool
    source: int
    target: int


class Import(Struct, array_like=True):
    """Fills an entry of a pool with what an Export gave."""

    pool: Pool
    entry: int
    parts: list[bytes]  # one for each stage


class Export(Struct, array_like=True, gc=False):
    """Asks for the contents of an entry. Joined, the stages' parts are the same for any split."""

    pool: Pool
    entry: int


class Span(Struct, array_like=True, gc=False):
    """Rows that are consecutive tokens of one sequence. They follow those of the span before.

    For an encoder a span is a whole text, from position 0, and its sequence needs no pages.
    """

    sequence: int
    position: int  # of its first row
    rows: int
    second_text: int = 0  # in a pair of texts, the position at which the second begins
    drafts: int = 0  # so many last rows are guesses, and the next span may begin at any of them
    # Asks a model's own draft layer for guesses at what follows the token that is sampled last. It
    # writes in the pages of that many positions after the span.
    wanted_drafts: int = 0


class Output(Struct, array_like=True, gc=False):
    """A token to sample from a row's logits. The replies to one prompt share its last row.

    A model that pools makes a vector instead, from this row and those before it in its span.
    """

    sequence: int
    row: int
    position: int  # of the token to sample
    scored: int = -1  # if given, nothing is sampled, and this token's log-probability is wanted


class Embeddings(Struct, array_like=True):
    """Input rows, such as an image's, that replace the embeddings of their tokens."""

    first_row: int
    floats: bytes  # float32, row by row


class Window(Struct, omit_defaults=True):
    """One forward pass. Its parts take effect in the order of these fields."""

    id: int
    removed: list[int] = []  # sequences to forget; an unknown one is ignored
    added: list[NewSequence] = []
    edits: list[TableEdit] = []
    copies: list[Copy] = []
    imports: list[Import] = []
    exports: list[Export] = []
    tokens: list[int] = []  # one for each row
    embeddings: list[Embeddings] = []
    handoffs: list[bytes] = []  # for a pipeline that lacks the first stage; see WindowResult
    spans: list[Span] = []
    outputs: list[Output] = []  # in the order of their rows
    keep_logits: bool = False


class Masks(Struct, array_like=True):
    """The tokens that a sequence's grammar allows. They are made while their window runs.

    An output of a sequence that has a grammar waits briefly for the Masks whose `position` is that
    of the sequence's first sampled output in the window. The core keeps each sequence's latest.
    """

    sequence: int
    position: int
    # For `position`, and then after each draft. Bit t % 8 of byte t // 8 allows token t. The list
    # ends at the first draft that the grammar forbids.
    bits: list[bytes]


class ExpertFetch(Struct, array_like=True, gc=False):
    """Experts that a stage asked its loader threads for at one time."""

    experts: int
    rung: float
    answered: float
    finished: float


class StageTiming(Struct, array_like=True):
    """A window's way through one stage, in seconds of the monotonic clock."""

    rung: float  # the stage's doorbell was rung
    free: float  # the stage had finished the window before, and any SAMPLED tokens were known
    answered: float  # the stage took the window
    received: float  # the hand-off from the stage before was complete
    finished: float
    cpu: float  # processor time between `received` and `finished`, per thread
    fetches: tuple[ExpertFetch, ...] = ()


class Link(Struct, array_like=True):
    """A window's way from one process to the next, on the clock of its timings."""

    stage: int  # that it went to; the number of stages for its way back to the scheduler
    sent: float
    arrived: float


class WindowResult(Struct, omit_defaults=True):
    id: int
    tokens: list[int] = []  # one for each output
    logprobs: dict[int, Logprob] = {}  # by output, where the sequence's sampling asks for them
    # float32. With `keep_logits`, each output's logits. From a model that samples nothing, one
    # entry: a vector for each output if it pools, and else all its rows.
    vectors: list[bytes] = []
    timings: list[StageTiming] = []  # one for each stage
    links: list[Link] = []  # if some stages are in other processes
    # From a pipeline that lacks the last stage: float32 rows, for each register that is carried.
    handoffs: list[bytes] = []
    exported: list[list[bytes]] = []  # by export, and then by stage
    mask_wait_s: float = 0.0  # a part of the last stage's time
    lookups: list[Lookups] = []  # by span, for a model with experts
    expert_demand: bytes = b""  # int16 [layer][expert]; see Demand in the core's expert_policy.h
    error: Failure | None = None
    drafts: dict[int, list[int]] = {}  # by sequence; at most its span's `wanted_drafts`

    @property
    def submitted(self) -> float:
        first = self.links[0] if self.links else None
        return first.sent if first and first.stage == 0 else self.timings[0].rung

    @property
    def returned(self) -> float:
        """When the scheduler's doorbell was rung."""
        last = self.links[-1] if self.links else None
        is_remote = last and last.stage == len(self.timings)
        return last.arrived if last and is_remote else self.timings[-1].finished
