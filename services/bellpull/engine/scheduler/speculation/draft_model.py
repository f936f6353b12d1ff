"""Drafts by a small model, which runs while the window that they are for waits.

It has a KV cache of its own, but borrows each sequence's page numbers, so it needs no allocator. It
reads a sequence only when it is about to draft for it. Costs are in steps of the served model.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from weakref import WeakKeyDictionary

from msgspec import structs

from bellpull.engine.executor.local import Outcome, Runner, WarmUp
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.scheduler.scheduler import Drafts, Room
from bellpull.engine.scheduler.speculation.costs import Cost
from bellpull.engine.sequence import Draw, Plan, Sequence, Span
from bellpull_schemas.pages import PAGE_TOKENS

FIRST_CHANCE = 0.75
FIRST_WEIGHT = 5  # as if so many drafts had shown it
LEARNING_RATE = 0.1
# For each token without drafts, because a text may become easier.
FORGETTING_RATE = 0.002
MARGIN = 1.1
# Drafting may lose this share of the time, beyond what it has won and what it starts with.
ALLOWANCE = 0.015
FIRST_CREDIT = 8.0
MOST_CREDIT = 128.0
# A prompt is read once that costs less than this, plus this for each token of the reply so far: a
# reply that has been long is likely to go on.
CHEAP_READING = 2.0
READING_PER_TOKEN = 0.25
READING_ROWS = 64  # in one window, since the served model waits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    runner: Runner
    warm_up: WarmUp
    vocabulary: int  # its head may be padded otherwise than the served model's


@dataclass(eq=False, slots=True)
class _Shadow:
    twin: Sequence  # the sequence as the draft model has it: drafts follow its real tokens
    known: int  # how many of those are real
    chance: float = FIRST_CHANCE  # that a draft is right
    scored: int = 0
    listed: int = 0  # its pages up to here are in `DraftModel._holds`
    goal: int = 0  # the twin's length at the end of its round
    is_drafting: bool = False
    is_fresh: bool = False  # its round is over, and no window has had the result


class DraftModel:
    def __init__(
        self, draft: Draft, cost: Cost, most: int, vocabulary: int, on_news: Callable[[], None]
    ) -> None:
        self._runner = draft.runner
        self._cost, self._own_cost = cost, Cost.of(draft.warm_up)
        self._most = most
        self._vocabulary, self._own_vocabulary = vocabulary, draft.vocabulary
        self._on_news = on_news
        self._credit = FIRST_CREDIT
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()
        self._rounds: dict[Plan, list[Sequence]] = {}
        self._holds: dict[int, bytes] = {}  # by page, the hash of what this model's cache has there
        self._runner.start(self._finish_windows)

    def is_drafting_for(self, sequences: list[Sequence]) -> bool:
        return any(shadow.is_drafting for shadow in map(self._shadows.get, sequences) if shadow)

    def chance_to_beat(self, sequence: Sequence) -> float:
        """What a free guess must promise to be better than this model's."""
        shadow = self._shadows.get(sequence)
        return max(0.0, (shadow.chance if shadow else FIRST_CHANCE) - self._steps(1))

    def guess(self, sequences: list[Sequence], rows: int, room: Room) -> Drafts | None:
        """For some of a window's `rows` sequences. None if a round has begun: ask after it."""
        shadows = {sequence: self._shadow_of(sequence) for sequence in sequences}
        fresh = {s: shadow for s, shadow in shadows.items() if shadow.is_fresh}
        if not fresh:
            self._credit = min(MOST_CREDIT, self._credit + ALLOWANCE * self._cost.steps(rows))
            for sequence, shadow in shadows.items():
                self._learn(sequence, shadow, self._cost.steps(rows) / rows)
            return None if self._begin_round(shadows, rows, room) else {}
        drafts: Drafts = {}
        for sequence, shadow in fresh.items():
            shadow.is_fresh = False
            if shadow.known == len(sequence.tokens):
                made = shadow.twin.tokens[shadow.known :]
                drafts[sequence] = tuple(takewhile(lambda token: token < self._vocabulary, made))
                self._credit -= self._cost.row_share * len(made)
        return drafts

    def _steps(self, rows: int) -> float:
        return self._own_cost.steps(rows) * self._own_cost.step_s / self._cost.step_s

    def _shadow_of(self, sequence: Sequence) -> _Shadow:
        if (shadow := self._shadows.get(sequence)) is None:
            # The same seed, so that it tends to draw what the served model will.
            bias = [b for b in sequence.sampling.logit_bias if b[0] < self._own_vocabulary]
            sampling = structs.replace(
                sequence.sampling, logprobs=None, grammar="", logit_bias=bias
            )
            twin = replace(sequence, sampling=sampling, tokens=self._own(sequence.tokens), pages=[])
            shadow = self._shadows[sequence] = _Shadow(twin, len(twin.tokens))
        return shadow

    def _own(self, tokens: list[int]) -> list[int]:
        return [min(token, self._own_vocabulary - 1) for token in tokens]

    def _learn(self, sequence: Sequence, shadow: _Shadow, token_steps: float) -> None:
        """Scores the last drafts, and replaces them with the tokens that came."""
        twin, right = shadow.twin, 0
        came = sequence.tokens[shadow.known :]
        for drafted, token in zip(twin.tokens[shadow.known :], came, strict=False):
            shadow.scored += 1
            rate = max(LEARNING_RATE, 1 / (FIRST_WEIGHT + shadow.scored))
            shadow.chance += rate * ((drafted == token) - shadow.chance)
            if drafted != token:
                break
            right += 1
        shadow.chance += FORGETTING_RATE * max(0.0, FIRST_CHANCE - shadow.chance)
        self._credit += right * token_steps
        twin.tokens[shadow.known :] = self._own(came)
        twin.computed = min(twin.computed, shadow.known + right, len(twin.tokens) - 1)
        shadow.known = len(twin.tokens)

    def _depth(self, chances: list[float], rows: int) -> int:
        """Each further draft must give tokens faster than the window does without it."""
        tokens, steps = float(rows), self._cost.steps(rows)
        further_steps = self._steps(len(chances)) + self._cost.row_share * len(chances)
        for depth in range(self._most):
            further_tokens = sum(chance ** (depth + 1) for chance in chances)
            if further_tokens / further_steps < MARGIN * tokens / steps:
                return depth
            tokens, steps = tokens + further_tokens, steps + further_steps
        return self._most

    def _begin_round(self, shadows: dict[Sequence, _Shadow], rows: int, room: Room) -> bool:
        likely = [s for s, shadow in shadows.items() if self._depth([shadow.chance], 1)]
        chosen = [s for s in likely if self._is_worth_reading(s, shadows[s])]
        if not (depth := self._depth([shadows[s].chance for s in chosen], rows)):
            return False
        for sequence in chosen:
            shadows[sequence].goal = len(sequence.tokens) + room(sequence, depth)
        return self._submit(chosen)

    def _is_worth_reading(self, sequence: Sequence, shadow: _Shadow) -> bool:
        self._skip_held_pages(sequence, shadow)
        replied = len(sequence.tokens) - sequence.prompt_length
        bearable = min(self._credit, CHEAP_READING + READING_PER_TOKEN * replied)
        return self._steps(shadow.twin.rows_left) <= bearable

    def _skip_held_pages(self, sequence: Sequence, shadow: _Shadow) -> None:
        twin = shadow.twin
        if twin.pages is not sequence.pages:  # it is new, or was preempted
            twin.pages = twin.sliding_pages = sequence.pages
            twin.computed = shadow.listed = 0
        for index in range(twin.computed // PAGE_TOKENS, (shadow.known - 1) // PAGE_TOKENS):
            if self._holds.get(twin.pages[index]) != sequence.hashes[index]:
                break
            twin.computed = (index + 1) * PAGE_TOKENS

    def _submit(self, sequences: list[Sequence]) -> bool:
        """One more draft for each of them. One that has much to read only gets on with that."""
        plan, members = Plan(-1, 0), []
        for sequence in sequences:
            shadow = self._shadows[sequence]
            twin = shadow.twin
            has_moved_on = twin.pages is not sequence.pages or shadow.known < len(sequence.tokens)
            if has_moved_on or len(twin.tokens) >= shadow.goal:
                continue
            self._skip_held_pages(sequence, shadow)  # a sibling may just have read them
            rows = min(twin.rows_left, max(1, READING_ROWS - plan.rows))
            plan.spans.append(Span(twin, twin.computed, rows, False))
            plan.rows += rows
            self._note_pages(sequence, shadow, rows)
            if twin.rows_left == 0:
                plan.draws.append(Draw(twin, plan.rows - 1, len(twin.tokens), False))
            else:
                shadow.goal = 0
            shadow.is_drafting = True
            members.append(sequence)
        if members:
            self._credit -= self._steps(plan.rows)
            self._rounds[plan] = members
            self._runner.submit(plan)
        return bool(members)

    def _note_pages(self, sequence: Sequence, shadow: _Shadow, rows: int) -> None:
        twin = shadow.twin
        first = twin.computed // PAGE_TOKENS
        twin.computed += rows
        for page in twin.pages[first : pages_for(twin.computed)]:
            self._holds.pop(page, None)
        full = min(twin.computed, shadow.known - 1) // PAGE_TOKENS
        for index in range(shadow.listed, full):
            self._holds[twin.pages[index]] = sequence.hashes[index]
        shadow.listed = full

    def _finish_windows(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            members = self._rounds.pop(outcome.plan)
            if outcome.error:
                log.warning("the draft model failed: %s", outcome.error)
                self._credit = -MOST_CREDIT
            else:
                for draw, drawn in zip(outcome.plan.draws, outcome.results, strict=True):
                    draw.sequence.tokens.append(drawn.token)
            for sequence in members:
                shadow = self._shadows[sequence]
                shadow.is_drafting, shadow.is_fresh = False, True
            if outcome.error or not self._submit(members):
                self._on_news()

    def close(self) -> None:
        self._runner.close()
