"""Chooses the rows of one group's next window."""

from collections import Counter
from collections.abc import Callable
from typing import Literal, Protocol

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.manager import KVCacheManager
from bellpull.engine.scheduler.admission import Admission
from bellpull.engine.scheduler.batch import Batch, Drafts
from bellpull.engine.scheduler.chunks import ChunkSizer, pipelined_rows
from bellpull.engine.scheduler.image_cache import ImageCache
from bellpull.engine.scheduler.mask_waits import MaskWaits
from bellpull.engine.scheduler.texts import add_texts
from bellpull.engine.sequence import Sequence
from bellpull_schemas.window import SAMPLED, Output, Span, WindowResult

# Reserves pages for so many drafts of a sequence, and returns for how many it could.
ReserveDrafts = Callable[[Sequence, int], int]


class Drafter(Protocol):
    def propose(
        self, sequences: list[Sequence], rows: int, reserve: ReserveDrafts
    ) -> Drafts | None:
        """Drafts for some of a window's `rows` decoding sequences, or None if it should wait."""

    def wanted_drafts(self, sequences: list[Sequence], rows: int) -> dict[Sequence, int]:
        """How many drafts their window is to make for the next one."""

    def take_drafts(self, batch: Batch, result: WindowResult) -> None:
        """Once the sequences have the window's tokens."""

    def expects_drafts(self, sequences: list[Sequence]) -> bool:
        """Whether any of them is likely to have drafts once its next token is known."""

    def forget(self, sequence: Sequence) -> None: ...


class Planner:
    def __init__(
        self,
        config: SchedulerConfig,
        sequences: list[Sequence],
        kv_cache: KVCacheManager,
        admission: Admission,
        mask_waits: MaskWaits,
        images: ImageCache,
        drafter: Drafter | None,
    ) -> None:
        self.chunks = ChunkSizer(config.window_tokens)
        self.reading: set[Sequence] = set()  # their prefill waits for pages from the store
        self._window_tokens = config.window_tokens
        self._config = config
        self._sequences = sequences
        self._kv_cache = kv_cache
        self._admission = admission
        self._mask_waits = mask_waits
        self._images = images
        self._drafter = drafter
        self._prefill_turns = Counter[int]()  # by group

    def limit_window_tokens(self, most: int) -> None:
        self._window_tokens = most

    def waits_for(self, sequence: Sequence) -> Literal["pages", "image", "mask"] | None:
        """What a running sequence's next row lacks: stored pages, embeddings or a mask."""
        if not sequence.is_running or not sequence.rows_left:
            return None
        if sequence in self.reading:
            return "pages"
        if self._images.ready_until(sequence) <= sequence.kv.computed:
            return "image"
        return "mask" if self._mask_waits.is_waiting(sequence) else None

    def add_decode_rows(self, batch: Batch, members: list[Sequence]) -> None:
        decoding = [s for s in members if s.prompt_length <= s.kv.computed == len(s.tokens) - 1]
        is_mixed = len(decoding) < len(members)
        if self._mask_waits:
            decoding = [s for s in decoding if not self._mask_waits.is_waiting(s)]
        decoding = self._kv_cache.make_writable(decoding)
        drafts: Drafts | None = {}
        wanted: dict[Sequence, int] = {}
        # While a prompt is being prefilled, no row is cheap enough to spend on a guess.
        if self._drafter and decoding and not (is_mixed and any(map(self._can_prefill, members))):
            may_draft = [s for s in decoding if not s.submit.spare]
            if self._mask_waits:
                may_draft = [s for s in may_draft if not self._mask_waits.is_cautious(s)]
            drafts = self._drafter.propose(may_draft, len(decoding), self._kv_cache.reserve_drafts)
            wanted = self._drafter.wanted_drafts(may_draft, len(decoding))
        if drafts is None:
            return
        plain = [s for s in decoding if s not in drafts] if drafts else decoding
        self._add_single_rows(batch, plain, [s.tokens[-1] for s in plain])
        for sequence, tokens in drafts.items():
            # Drafts share the budget of prefill rows, for which the stages' memory is sized.
            room = self._window_tokens - batch.draft_rows
            self._add_drafted_span(batch, sequence, tokens[:room])
        batch.decode_rows = len(decoding)
        if wanted:
            self._ask_for_drafts(batch, wanted)

    def _ask_for_drafts(self, batch: Batch, wanted: dict[Sequence, int]) -> None:
        """The draft layer writes past each span, so it gets only as many as there are pages for."""
        for sequence, span in zip(batch.sequences, batch.window.spans, strict=True):
            if sequence in wanted:
                reserved = self._kv_cache.reserve_drafts(sequence, span.drafts + wanted[sequence])
                span.wanted_drafts = reserved - span.drafts

    def add_decode_rows_ahead(self, batch: Batch, members: list[Sequence]) -> None:
        """For sequences whose next tokens are still being sampled by a window in flight."""
        decoding = self._kv_cache.make_writable([s for s in members if s.next_output < s.limit])
        batch.is_ahead, batch.decode_rows = True, len(decoding)
        self._add_single_rows(batch, decoding, [SAMPLED] * len(decoding))

    def _add_single_rows(self, batch: Batch, sequences: list[Sequence], tokens: list[int]) -> None:
        """The first rows of a window. They are made in bulk, because the stages wait meanwhile."""
        window = batch.window
        window.tokens = tokens
        window.spans = [Span(s.id, s.next_output - 1, 1) for s in sequences]
        window.outputs = [Output(s.id, row, s.next_output) for row, s in enumerate(sequences)]
        batch.sequences, batch.recipients = list(sequences), list(sequences)
        known_rows, unconfirmed_rows = (0, 1) if batch.is_ahead else (1, 0)
        for sequence in sequences:
            self._kv_cache.advance(sequence, known_rows, unconfirmed_rows)
            sequence.expect_output()

    def _add_drafted_span(self, batch: Batch, sequence: Sequence, drafts: tuple[int, ...]) -> None:
        span = Span(sequence.id, sequence.kv.computed, 1 + len(drafts), drafts=len(drafts))
        batch.window.spans.append(span)
        batch.sequences.append(sequence)
        for position, token in enumerate((sequence.tokens[-1], *drafts), sequence.next_output):
            _add_output(batch, sequence, batch.rows, position)
            batch.window.tokens.append(token)
        batch.drafts[sequence] = drafts
        batch.draft_rows += len(drafts)
        self._kv_cache.advance(sequence, 1, len(drafts))
        sequence.expect_output()

    def _can_prefill(self, sequence: Sequence) -> bool:
        return sequence.is_prefilling and not self.waits_for(sequence)

    def add_prefill_rows(self, batch: Batch, members: list[Sequence]) -> None:
        if self._config.is_encoder:
            turn = self._prefill_turns[batch.group]
            add_texts(batch, members, self._kv_cache, self._window_tokens, turn)
            self._prefill_turns[batch.group] += bool(batch.rows)
            return
        prefilling = [s for s in members if s.is_prefilling and s not in self.reading]
        self._share_prefill_rows(batch, [s for s in prefilling if not s.submit.spare])
        if not batch.prefill_rows:
            self._share_prefill_rows(batch, [s for s in prefilling if s.submit.spare])

    def _share_prefill_rows(self, batch: Batch, prefilling: list[Sequence]) -> None:
        """Short prompts go first. Half the budget is kept for one owner's oldest, in turns."""
        if not prefilling:
            return
        prompt_rows = sum(len(s.tokens) - s.kv.cached_tokens for s in prefilling)
        budget = self._window_tokens - batch.draft_rows
        budget = min(budget, pipelined_rows(self._config, prompt_rows))
        streaming = (
            s for s in self._sequences if s.is_decoding and len(s.tokens) > s.prompt_length
        )
        if any(not s.submit.spare for s in streaming):
            budget = min(budget, self.chunks.rows(batch, max(s.kv.computed for s in prefilling)))
        owners = list(dict.fromkeys(s.submit.owner for s in prefilling))
        self._prefill_turns[batch.group] += 1
        owner = owners[self._prefill_turns[batch.group] % len(owners)]
        oldest = next(s for s in prefilling if s.submit.owner == owner)
        reserved = self._ready_rows(oldest, (budget + 1) // 2, may_exceed=True)
        for sequence in sorted(prefilling, key=lambda s: s.rows_left):
            if sequence is oldest:
                reserved = 0
            if budget > reserved:
                self._kv_cache.catch_up(sequence)
                is_first = not batch.prefill_rows and not reserved
                if rows := self._ready_rows(sequence, budget - reserved, may_exceed=is_first):
                    self._add_chunk(batch, sequence, rows)
                    budget -= rows

    def _ready_rows(self, sequence: Sequence, most: int, may_exceed: bool) -> int:
        end = min(self._images.ready_until(sequence), self._kv_cache.next_stop(sequence))
        rows = max(0, min(most, end - sequence.kv.computed))
        rows = self._images.chunk_rows(sequence, rows, may_exceed)
        if rows == sequence.rows_left and sequence.submit.sampling.grammar:
            # The last row needs its followers' masks too, but a client never waits for a spare.
            followers = self._admission.followers_of(sequence)
            awaited = [s for s in followers if sequence.submit.spare or not s.submit.spare]
            if any(map(self._mask_waits.is_waiting, (sequence, *awaited))):
                return 0
        return rows

    def _add_chunk(self, batch: Batch, sequence: Sequence, rows: int) -> None:
        window, start, first_row = batch.window, sequence.kv.computed, batch.rows
        followers = self._admission.followers_of(sequence) if rows == sequence.rows_left else []
        window.embeddings += self._images.embeddings(sequence, rows, first_row)
        window.tokens += sequence.tokens[start : start + rows]
        window.spans.append(Span(sequence.id, start, rows))
        batch.sequences.append(sequence)
        self._kv_cache.advance(sequence, rows)
        # Only the last row has an output, unless the prompt's own tokens are being scored.
        for position in range(sequence.next_output, min(start + rows + 1, sequence.limit)):
            scored = sequence.tokens[position] if position < len(sequence.tokens) else -1
            _add_output(batch, sequence, first_row + position - 1 - start, position, scored)
            sequence.expect_output()
        for other in followers:
            if not self._mask_waits.is_waiting(other) and self._kv_cache.fork(sequence, other):
                _add_output(batch, other, batch.rows - 1, other.next_output)
                other.expect_output()


def _add_output(
    batch: Batch, sequence: Sequence, row: int, position: int, scored: int = -1
) -> None:
    batch.window.outputs.append(Output(sequence.id, row, position, scored))
    batch.recipients.append(sequence)
