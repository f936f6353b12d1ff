"""Orders a mask for every draw of a constrained sequence, and hands it to the core when it comes.

A matcher's state follows from the sequence's generated tokens alone. That is all that preemption,
failover and a crash of the grammar process need.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, count, repeat
from typing import NamedTuple

from bellpull import _core
from bellpull.engine.grammar.process import GrammarProcess
from bellpull.engine.grammar.protocol import Answer, Job, Orders, Setup
from bellpull.engine.sequence import Plan, Sequence, State
from bellpull_schemas.messages import Failure

# A sequence that waited for one mask through so many deaths of the process has caused them.
MOST_CRASHES = 2


class _Order(NamedTuple):
    position: int
    masks: list[_core.Mask]  # for that position, and then after each draft


@dataclass(eq=False, slots=True)
class _Matcher:
    id: int
    sequence: Sequence
    latest: _Order | None = None
    unanswered: deque[_Order] = field(default_factory=deque)
    crashes: int = 0


class Masks:
    def __init__(
        self,
        setup: Setup,
        on_news: Callable[[], None],
        on_error: Callable[[Sequence, Failure], None],
    ) -> None:
        self._setup = setup
        self._on_news = on_news
        self._on_error = on_error
        self._process: GrammarProcess | None = None
        self._ids = count()
        self._matchers: dict[Sequence, _Matcher] = {}
        self._by_id: dict[int, _Matcher] = {}
        self._orders = Orders([], [])

    def add(self, sequence: Sequence) -> None:
        if sequence.sampling.grammar:
            matcher = _Matcher(next(self._ids), sequence)
            self._matchers[sequence] = self._by_id[matcher.id] = matcher

    def attach(self, plan: Plan) -> None:
        """Gives the plan's draws their masks, most of which are still to be made."""
        if not self._matchers:
            return
        drafts = {span.sequence: span.drafts for span in plan.spans}
        for index, draw in enumerate(plan.draws):
            if not draw.is_scored and (matcher := self._matchers.get(draw.sequence)):
                order = self._order(matcher, drafts.get(draw.sequence, ()))
                plan.masks[index] = order.masks[len(draw.drafts)]

    def send(self) -> None:
        """Sends what the plans have ordered, and what sequences wait for."""
        for sequence, matcher in list(self._matchers.items()):
            if sequence.state is State.DONE:
                del self._matchers[sequence], self._by_id[matcher.id]
                if matcher.latest:
                    self._orders.finished.append(matcher.id)
        # Those that waited at a death go first and one at a time, so that only its cause is blamed.
        suspects = [matcher for matcher in self._matchers.values() if matcher.crashes]
        for matcher in suspects[:1] or self._matchers.values():
            if matcher.sequence.waits_for_mask:
                self._order(matcher, ())
        if self._orders.jobs and self._process is None:
            self._process = GrammarProcess(self._setup, self._take, self._start_over)
        if self._process and (self._orders.jobs or self._orders.finished):
            self._process.send(self._orders)
            self._orders = Orders([], [])

    def _order(self, matcher: _Matcher, drafts: tuple[int, ...]) -> _Order:
        sequence, latest = matcher.sequence, matcher.latest
        # A position is ordered twice only while rows wait for their masks, and those get no drafts.
        if latest and latest.position == len(sequence.tokens):
            return latest
        grammar = "" if latest else sequence.sampling.grammar
        tokens = sequence.tokens[latest.position if latest else sequence.prompt_length :]
        self._orders.jobs.append(
            Job(matcher.id, grammar, tokens, drafts, "" if latest else sequence.owner)
        )
        masks = [_core.Mask() for _ in range(1 + len(drafts))]
        matcher.latest = order = _Order(len(sequence.tokens), masks)
        matcher.unanswered.append(order)
        return order

    def _take(self, answer: Answer) -> None:
        if (matcher := self._by_id.get(answer.matcher)) is None:
            return
        sequence, order = matcher.sequence, matcher.unanswered.popleft()
        for mask, bits in zip(order.masks, chain(answer.masks, repeat(b"")), strict=False):
            mask.set(bits)
        matcher.crashes = 0
        was_waiting = sequence.waits_for_mask
        if answer.error:
            self._on_error(sequence, Failure("grammar_failed", answer.error))
        else:
            sequence.mask_at = order.position
        if was_waiting or answer.error:
            self._on_news()

    def _start_over(self) -> None:
        self._process, self._orders = None, Orders([], [])
        for sequence, matcher in self._matchers.items():
            matcher.crashes += bool(matcher.unanswered)
            for order in matcher.unanswered:
                for mask in order.masks:
                    mask.set(b"")
            matcher.unanswered.clear()
            matcher.latest = None
            sequence.mask_at = -1
            sequence.masks_first_until = max(sequence.masks_first_until, len(sequence.tokens) + 2)
            if matcher.crashes >= MOST_CRASHES:
                self._on_error(sequence, Failure("grammar_failed", "its process ended twice"))
        self._on_news()

    def tick(self) -> None:
        if self._process:
            self._process.tick(any(matcher.unanswered for matcher in self._matchers.values()))

    def close(self) -> None:
        if self._process:
            self._process.close()
