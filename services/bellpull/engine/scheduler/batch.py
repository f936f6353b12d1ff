"""The scheduler's own record of a window. Unlike the window, it points at live sequences."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bellpull.engine.sequence import Sequence
from bellpull_schemas.window import Window, WindowResult

Drafts = dict[Sequence, tuple[int, ...]]


@dataclass(eq=False, slots=True)
class Batch:
    window: Window
    group: int
    sequences: list[Sequence] = field(default_factory=list)  # of each span; decoding ones first
    recipients: list[Sequence] = field(default_factory=list)  # of each output
    drafts: Drafts = field(default_factory=dict)
    decode_rows: int = 0  # one for each decoding sequence
    draft_rows: int = 0
    fair_rows: int = 0  # the decode rows that it would have if all groups were equally full
    is_ahead: bool = False  # it was planned while its group's previous window was in flight

    @property
    def rows(self) -> int:
        return len(self.window.tokens)

    @property
    def prefill_rows(self) -> int:
        return self.rows - self.decode_rows - self.draft_rows


class FinishedBatch(NamedTuple):
    batch: Batch
    result: WindowResult
    collected: float  # when the result reached the scheduler, on the clock of its timings
    kept: list[int]  # the outputs that gave their sequence a token
    accepted: list[Sequence]  # a sequence is listed once for each of its drafts that was right
