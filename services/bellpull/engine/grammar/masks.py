"""Orders a mask for every token of a sequence that has a grammar, and passes it on to the core.

A grammar's state follows from the sequence's generated tokens alone. So preemption, failover and
a crash of the grammar process need nothing to be saved.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from bellpull.engine.executor.base import Executor
from bellpull.engine.grammar.process import GrammarProcess
from bellpull.engine.grammar.protocol import GrammarSetup, MaskAnswer, MaskOrder, MaskOrders
from bellpull.engine.scheduler.batch import Batch
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Sequence
from bellpull_schemas.messages import Failure
from bellpull_schemas.window import Masks

# A sequence that waited for one mask through so many deaths of the process has caused them.
MOST_CRASHES = 2
CRASHED = Failure("grammar_failed", "its process ended twice")


@dataclass(eq=False, slots=True)
class _Matcher:
    """A sequence's grammar in the grammar process, where it goes by the sequence's id."""

    sequence: Sequence
    ordered_at: int = 0  # the position of its latest order; 0 if the process does not know it
    unanswered: deque[int] = field(default_factory=deque)  # the positions of its orders
    crashes: int = 0


class MaskMaker:
    def __init__(
        self,
        setup: GrammarSetup,
        executor: Executor,
        scheduler: Scheduler,
        wake: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._executor = executor
        self._scheduler = scheduler
        self._waits = scheduler.mask_waits
        self._wake = wake
        self._process: GrammarProcess | None = None
        self._matchers: dict[int, _Matcher] = {}
        self._orders = MaskOrders([], [])

    def add(self, sequence: Sequence) -> None:
        if sequence.submit.sampling.grammar:
            self._matchers[sequence.id] = _Matcher(sequence)

    def remove(self, sequence: Sequence) -> None:
        if (matcher := self._matchers.pop(sequence.id, None)) and matcher.ordered_at:
            self._orders.finished.append(sequence.id)
            # A window in flight need not wait for a mask that will never come.
            self._executor.send_masks(Masks(sequence.id, matcher.ordered_at, []))

    def order_for(self, batch: Batch) -> None:
        for output in batch.window.outputs if self._matchers else ():
            if output.scored < 0 and (matcher := self._matchers.get(output.sequence)):
                self._order(matcher, batch.drafts.get(matcher.sequence, ()))

    def send_orders(self) -> None:
        """For the windows just submitted, and for the sequences that wait for a mask."""
        # Grammars that were at work in a crash are retried alone, so that only its cause is blamed.
        suspects = [matcher for matcher in self._matchers.values() if matcher.crashes]
        for matcher in suspects[:1] or self._matchers.values():
            if self._waits.is_waiting(matcher.sequence):
                self._order(matcher, ())
        if self._orders.new and self._process is None:
            self._process = GrammarProcess(self._setup, self._take, self._start_over)
        if self._process and (self._orders.new or self._orders.finished):
            self._process.send(self._orders)
            self._orders = MaskOrders([], [])

    def _order(self, matcher: _Matcher, drafts: tuple[int, ...]) -> None:
        sequence, ordered_at = matcher.sequence, matcher.ordered_at
        # One order covers all of a window's drafts. A row that is redone has none, and reuses it.
        if ordered_at == len(sequence.tokens):
            return
        tokens = sequence.tokens[ordered_at or sequence.prompt_length :]
        order = MaskOrder(sequence.id, "", tokens, drafts)
        if not ordered_at:
            order.grammar, order.owner = sequence.submit.sampling.grammar, sequence.submit.owner
        self._orders.new.append(order)
        matcher.ordered_at = len(sequence.tokens)
        matcher.unanswered.append(matcher.ordered_at)

    def _take(self, answer: MaskAnswer) -> None:
        matcher = self._matchers.get(answer.matcher)
        if matcher is None or matcher.sequence.finish:
            return
        sequence, position = matcher.sequence, matcher.unanswered.popleft()
        self._executor.send_masks(Masks(sequence.id, position, answer.masks))
        matcher.crashes = 0
        if answer.error or self._waits.is_waiting(sequence):
            self._wake()
        if answer.error:
            self._scheduler.end(sequence, "error", Failure("grammar_failed", answer.error))
        else:
            self._waits.arrived(sequence, position)

    def _start_over(self) -> None:
        self._process, self._orders = None, MaskOrders([], [])
        for matcher in self._matchers.values():
            matcher.crashes += bool(matcher.unanswered)
            matcher.unanswered.clear()
            matcher.ordered_at = 0
            if matcher.sequence.finish:
                continue
            self._waits.restart(matcher.sequence)
            if matcher.crashes >= MOST_CRASHES:
                self._scheduler.end(matcher.sequence, "error", CRASHED)
        self._wake()

    def tick(self) -> None:
        if self._process:
            self._process.tick(any(matcher.unanswered for matcher in self._matchers.values()))

    def close(self) -> None:
        if self._process:
            self._process.close()
