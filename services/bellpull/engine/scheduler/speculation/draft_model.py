"""Drafts by a small model, in a round of its own windows while the served model's window waits.

It has a KV cache of its own, but borrows each sequence's page numbers, so it needs no allocator. It
prefills a sequence only when it is about to draft for it. A step, the unit of cost, is the time
of one of the served model's windows with one row.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, takewhile

from msgspec import structs

from bellpull.engine.executor.base import Executor, WarmUp
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.scheduler.batch import Drafts
from bellpull.engine.scheduler.planner import ReserveDrafts
from bellpull.engine.scheduler.speculation.acceptance import FIRST_CHANCE, Acceptance
from bellpull.engine.scheduler.speculation.costs import WindowCost
from bellpull.engine.sequence import Sequence
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import NewSequence, Output, Pool, Span, TableEdit, Window, WindowResult

# Drafting pays for itself from a credit, which grows by the time that right drafts have saved and
# by this share of all time. So useless drafts can cost no more than that share.
ALLOWANCE = 0.015
FIRST_CREDIT = 8.0
MOST_CREDIT = 128.0
# A prompt is prefilled once that costs less than CHEAP_PREFILL steps, plus PREFILL_PER_TOKEN for
# each token so far: a reply that has been long is likely to go on.
CHEAP_PREFILL = 2.0
PREFILL_PER_TOKEN = 0.25
PREFILL_ROWS = 64  # in one window, since the served model waits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedDraft:
    executor: Executor
    warm_up: WarmUp
    vocabulary: int  # its head may be padded otherwise than the served model's


@dataclass(eq=False, slots=True)
class _Shadow:
    """A sequence as the draft model has it."""

    sequence: Sequence
    tokens: list[int]  # the real ones, and then the drafts
    known: int  # how many are real
    pages: list[int] = field(default_factory=list)  # the sequence's own list, until it is preempted
    computed: int = 0
    is_sent: bool = False  # the core has its tokens and pages up to `computed`
    listed: int = 0  # so many of its pages are in `DraftModel._page_hashes`
    acceptance: Acceptance = field(default_factory=Acceptance)
    goal: int = 0  # the length of `tokens` at the end of its round
    is_drafting: bool = False
    is_fresh: bool = False  # its round is over, and no window has had the drafts


class DraftModel:
    def __init__(
        self,
        draft: LoadedDraft,
        cost: WindowCost,
        most: int,
        vocabulary: int,
        wake: Callable[[], None],
    ) -> None:
        self._executor = draft.executor
        self._cost, self._own_cost = cost, WindowCost.of(draft.warm_up)
        self._most = most
        self._vocabulary, self._own_vocabulary = vocabulary, draft.vocabulary
        self._wake = wake
        self._credit = FIRST_CREDIT
        self._shadows: dict[Sequence, _Shadow] = {}
        self._window_ids = count()
        self._in_flight: deque[tuple[Window, list[_Shadow]]] = deque()
        self._removed: list[int] = []  # for the next window to tell the core
        self._page_hashes: dict[int, bytes] = {}  # of what this model's cache holds, by page
        self._executor.start(self._take_results)

    def is_drafting_for(self, sequences: list[Sequence]) -> bool:
        return any(shadow.is_drafting for shadow in map(self._shadows.get, sequences) if shadow)

    def chance_to_beat(self, sequence: Sequence) -> float:
        """What a draft that costs nothing to make must promise, to be better than this model's."""
        shadow = self._shadows.get(sequence)
        return max(0.0, (shadow.acceptance.chance if shadow else FIRST_CHANCE) - self._steps(1))

    def propose(
        self, sequences: list[Sequence], rows: int, reserve: ReserveDrafts
    ) -> Drafts | None:
        """For some of a window's `rows` sequences. None if a round has begun: ask after it."""
        shadows = [self._shadow_of(sequence) for sequence in sequences]
        if not (fresh := [shadow for shadow in shadows if shadow.is_fresh]):
            self._credit = min(MOST_CREDIT, self._credit + ALLOWANCE * self._cost.steps(rows))
            for shadow in shadows:
                self._learn(shadow, self._cost.steps(rows) / rows)
            return None if self._begin_round(shadows, rows, reserve) else {}
        drafts: Drafts = {}
        for shadow in fresh:
            shadow.is_fresh = False
            if shadow.known == len(shadow.sequence.tokens):
                made = shadow.tokens[shadow.known :]
                drafts[shadow.sequence] = tuple(takewhile(lambda t: t < self._vocabulary, made))
                self._credit -= self._cost.row_share * len(made)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._remove_from_core(shadow)

    def _remove_from_core(self, shadow: _Shadow) -> None:
        if shadow.is_sent:
            shadow.is_sent = False
            self._removed.append(shadow.sequence.id)

    def _steps(self, rows: int) -> float:
        """What one of this model's windows costs."""
        return self._own_cost.steps(rows) * self._own_cost.step_s / self._cost.step_s

    def _shadow_of(self, sequence: Sequence) -> _Shadow:
        if sequence not in self._shadows:
            tokens = self._in_vocabulary(sequence.tokens)
            self._shadows[sequence] = _Shadow(sequence, tokens, len(tokens))
        return self._shadows[sequence]

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [min(token, self._own_vocabulary - 1) for token in tokens]

    def _learn(self, shadow: _Shadow, token_steps: float) -> None:
        """Checks the last drafts, and replaces them with the tokens that came."""
        came = shadow.sequence.tokens[shadow.known :]
        right = shadow.acceptance.learn(shadow.tokens[shadow.known :], came)
        self._credit += right * token_steps
        shadow.tokens[shadow.known :] = self._in_vocabulary(came)
        shadow.computed = min(shadow.computed, shadow.known + right, len(shadow.tokens) - 1)
        shadow.known = len(shadow.tokens)

    def _depth(self, shadows: list[_Shadow], rows: int) -> int:
        chances = [shadow.acceptance.chance for shadow in shadows]
        return self._cost.best_depth(chances, rows, self._steps(len(chances)), self._most)

    def _begin_round(self, shadows: list[_Shadow], rows: int, reserve: ReserveDrafts) -> bool:
        chosen = [s for s in shadows if self._depth([s], 1) and self._is_worth_prefill(s)]
        if not (depth := self._depth(chosen, rows)):
            return False
        for shadow in chosen:
            shadow.goal = shadow.known + reserve(shadow.sequence, depth)
        return self._submit(chosen)

    def _is_worth_prefill(self, shadow: _Shadow) -> bool:
        self._skip_held_pages(shadow)
        replied = shadow.known - shadow.sequence.prompt_length
        bearable = min(self._credit, CHEAP_PREFILL + PREFILL_PER_TOKEN * replied)
        return self._steps(len(shadow.tokens) - shadow.computed) <= bearable

    def _skip_held_pages(self, shadow: _Shadow) -> None:
        kv = shadow.sequence.kv
        if shadow.pages is not kv.pages:  # it is new, or was preempted
            shadow.pages, shadow.computed, shadow.listed = kv.pages, 0, 0
            self._remove_from_core(shadow)
        for index in range(shadow.computed // PAGE_TOKENS, (shadow.known - 1) // PAGE_TOKENS):
            if self._page_hashes.get(shadow.pages[index]) != kv.hashes[index]:
                break
            shadow.computed = (index + 1) * PAGE_TOKENS
            self._remove_from_core(shadow)  # which lacks the tokens that are skipped

    def _submit(self, shadows: list[_Shadow]) -> bool:
        """A window for each sequence's next draft or prefill chunk. False if none needs one."""
        window, members = Window(next(self._window_ids)), []
        for shadow in shadows:
            s = shadow.sequence
            is_current = shadow.pages is s.kv.pages and shadow.known == len(s.tokens)
            if is_current and len(shadow.tokens) < shadow.goal:
                self._skip_held_pages(shadow)  # a sibling may just have filled them
                self._add_span(window, shadow)
                shadow.is_drafting = True
                members.append(shadow)
        if members:
            window.removed, self._removed = self._removed, []
            self._credit -= self._steps(len(window.tokens))
            self._in_flight.append((window, members))
            self._executor.submit(window)
        return bool(members)

    def _add_span(self, window: Window, shadow: _Shadow) -> None:
        s, start = shadow.sequence, shadow.computed
        end = min(len(shadow.tokens), start + max(1, PREFILL_ROWS - len(window.tokens)))
        first = start // PAGE_TOKENS if shadow.is_sent else 0
        if not shadow.is_sent:
            window.added.append(self._new_sequence(shadow))
        for pool in (Pool.PAGES, Pool.SLIDING_PAGES):
            window.edits.append(TableEdit(s.id, pool, first, shadow.pages[first : pages_for(end)]))
        window.tokens += shadow.tokens[start:end]
        window.spans.append(Span(s.id, start, end - start))
        if end == len(shadow.tokens):
            window.outputs.append(Output(s.id, len(window.tokens) - 1, end))
        else:
            shadow.goal = 0  # it only prefills in this round
        shadow.computed, shadow.is_sent = end, True
        for page in shadow.pages[start // PAGE_TOKENS : pages_for(end)]:
            self._page_hashes.pop(page, None)
        full = min(end, shadow.known - 1) // PAGE_TOKENS
        for index in range(shadow.listed, full):
            self._page_hashes[shadow.pages[index]] = s.kv.hashes[index]
        shadow.listed = full

    def _new_sequence(self, shadow: _Shadow) -> NewSequence:
        """With the same seed, so that this model tends to sample what the served one will."""
        s, asked = shadow.sequence, shadow.sequence.submit.sampling
        bias = [pair for pair in asked.logit_bias if pair[0] < self._own_vocabulary]
        sampling = structs.replace(asked, logprobs=None, grammar="", logit_bias=bias)
        return NewSequence(s.id, list(shadow.tokens), s.prompt_length, sampling, s.attempt.choice)

    def _take_results(self, results: list[WindowResult]) -> None:
        for result in results:
            window, members = self._in_flight.popleft()
            if result.error:
                log.warning("the draft model failed: %s", result.error.message)
                self._credit = -MOST_CREDIT
            tokens = zip((output.sequence for output in window.outputs), result.tokens, strict=True)
            sampled = {} if result.error else dict(tokens)
            for shadow in members:
                shadow.is_drafting, shadow.is_fresh = False, True
                if shadow.sequence.id in sampled:
                    shadow.tokens.append(sampled[shadow.sequence.id])
            if result.error or not self._submit(members):
                self._wake()
