"""Decides what goes into each window. It does no I/O, and knows nothing of weights.

There are no phases: each sequence's computed count chases its known count, under a budget of rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from bellpull.engine.memory import Memory
from bellpull.engine.pages import PagePool
from bellpull.engine.sequence import Draw, Drawn, Plan, Sequence, Span, State
from bellpull_schemas.messages import Finish, Slot

# While somebody is waiting for a next token, prompts get this fraction of a window's rows.
BESIDE_DECODE = 4


@dataclass(frozen=True)
class Shape:
    slots: int
    groups: int = 1
    stages: int = 1
    window_tokens: int = 256
    regroup: bool = True


class Scheduler:
    def __init__(self, shape: Shape, pool: PagePool, eos_tokens: frozenset[int]) -> None:
        self.shape = shape
        self.slots = [Slot() for _ in range(shape.slots)]
        self.sequences: list[Sequence] = []  # oldest first
        self.memory = Memory(pool, self.sequences)
        self.in_flight: list[Plan] = []
        self.regroups = 0
        self._eos_tokens = eos_tokens
        self._group_size = shape.slots // shape.groups
        self._window_ids = count()
        self._clock = count(1)
        self._next_group = 0

    def group_of(self, slot: int) -> int:
        return slot // self._group_size

    def flying(self) -> set[Sequence]:
        """The sequences that have rows in flight."""
        return {span.sequence for plan in self.in_flight for span in plan.spans}

    def add(self, sequence: Sequence) -> None:
        self._occupy(sequence.slot)
        self.sequences.append(sequence)

    def end(self, sequence: Sequence, finish: Finish) -> None:
        self.memory.release(sequence)
        self._vacate(sequence.slot)
        self.sequences.remove(sequence)
        sequence.state, sequence.finish = State.DONE, finish

    def _occupy(self, slot: int) -> None:
        if self.slots[slot].busy:
            raise AssertionError(f"slot {slot} is booked twice")
        self.slots[slot].busy = True
        self.slots[slot].uses += 1

    def _vacate(self, slot: int) -> None:
        self.slots[slot].busy = False
        self.slots[slot].last_used = next(self._clock)

    def plans(self) -> Iterator[Plan]:
        """Every window that can start now. Submit each before asking for the next."""
        if self.shape.regroup and self.shape.groups > 1:
            self._regroup()
        idle_groups = 0
        while idle_groups < self.shape.groups:
            self._admit()
            preemptions = self.memory.preemptions
            plan = self._plan(self._next_group)
            self._next_group = (self._next_group + 1) % self.shape.groups
            # A preemption may have made room for a sequence of a group that was passed over.
            idle_groups = 0 if plan or self.memory.preemptions > preemptions else idle_groups + 1
            if plan:
                self.in_flight.append(plan)
                yield plan

    def commit(self, plan: Plan, results: list[Drawn]) -> list[tuple[Draw, Drawn]]:
        """Takes in a finished window, and returns the draws that still have a sequence."""
        self.in_flight.remove(plan)
        live = []
        for draw, drawn in zip(plan.draws, results, strict=True):
            sequence = draw.sequence
            if sequence.state is State.DONE:
                continue
            live.append((draw, drawn))
            sequence.position += 1
            if not draw.is_scored:
                sequence.tokens.append(drawn.token)
                if drawn.token in self._eos_tokens and not sequence.sampling.ignore_eos:
                    self.end(sequence, "stop")
                    continue
            if sequence.position >= sequence.limit:
                self.end(sequence, "length")
        return live

    def _regroup(self) -> None:
        """Evens the groups out. Pages belong to the engine, so a move is only a change of slot."""
        size = self._group_size
        while True:
            busy = [0] * self.shape.groups
            for sequence in self.sequences:
                busy[self.group_of(sequence.slot)] += 1
            quietest = busy.index(min(busy))
            crowded = [s for s in self.sequences if busy[self.group_of(s.slot)] > min(busy) + 1]
            if not crowded:
                return
            flying = self.flying()
            mover = next((s for s in reversed(crowded) if s not in flying), None)
            if mover is None:
                return
            self._vacate(mover.slot)
            slots = range(quietest * size, (quietest + 1) * size)
            mover.slot = next(slot for slot in slots if not self.slots[slot].busy)
            self._occupy(mover.slot)
            self.regroups += 1

    def _admit(self) -> None:
        """Strictly by age, so that a large request is not starved by small ones."""
        for sequence in self.sequences:
            if sequence.state is not State.WAITING or self.follows_a_sibling(sequence):
                continue
            # One that was preempted with a draw in flight must first learn that token.
            if sequence.next_draw > len(sequence.tokens) or not self.memory.admit(sequence):
                return

    def follows_a_sibling(self, sequence: Sequence) -> bool:
        """Whether an older reply to the same prompt is about to read it for both."""
        if not sequence.before_first_draw:
            return False
        first = next(s for s in self.sequences if s.before_first_draw and s.is_sibling_of(sequence))
        return first is not sequence

    def _plan(self, group: int) -> Plan | None:
        flying = [plan for plan in self.in_flight if plan.group == group]
        members = [s for s in self.sequences if self.group_of(s.slot) == group and s.rows_left]
        plan = Plan(-1, group)
        # A group's decode rows travel together, because a second window would read the weights
        # a second time.
        if not any(other.decode_rows for other in flying):
            for sequence in members:
                if sequence.decoding and self.memory.make_writable(sequence, plan):
                    self._add_rows(plan, sequence, 1, is_decode=True)
            plan.decode_rows = plan.rows
        # Prompt chunks follow each other, but only while that fills a stage that would idle.
        if plan.rows or not flying or len(self.in_flight) < self.shape.stages:
            prompts = [s for s in members if s.state is State.RUNNING and not s.decoding]
            if prompts:
                self._add_prompts(plan, prompts)
        if not plan.rows:
            return None
        plan.id = next(self._window_ids)
        plan.fair_rows = min(plan.decode_rows, -(-len(self.sequences) // self.shape.groups))
        return plan

    def _add_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        """The shortest go first, but half the budget is kept for the oldest."""
        budget = self.shape.window_tokens
        if any(s.decoding and len(s.tokens) > s.prompt_length for s in self.sequences):
            budget = max(1, budget // BESIDE_DECODE)
        oldest = prompts[0]
        kept = min(oldest.rows_left, (budget + 1) // 2)
        for sequence in sorted(prompts, key=lambda s: s.rows_left):
            if sequence is oldest:
                kept = 0
            if budget > kept:
                self.memory.catch_up(sequence)
                rows = min(sequence.rows_left, budget - kept)
                self._add_rows(plan, sequence, rows, is_decode=False)
                budget -= rows

    def _add_rows(self, plan: Plan, sequence: Sequence, rows: int, is_decode: bool) -> None:
        start = sequence.computed
        forks = sequence.before_first_draw and rows == sequence.rows_left
        plan.spans.append(Span(sequence, start, rows, is_decode))
        self.memory.advance(sequence, rows)
        while sequence.next_draw <= start + rows and sequence.next_draw < sequence.limit:
            position = sequence.next_draw
            row = plan.rows + position - 1 - start
            plan.draws.append(Draw(sequence, row, position, position < len(sequence.tokens)))
            sequence.next_draw += 1
            sequence.preempted = False
        plan.rows += rows
        if forks:
            for other in self.sequences:
                if (
                    other.state is State.WAITING
                    and other.before_first_draw
                    and other.is_sibling_of(sequence)
                ):
                    self.memory.fork(sequence, other)
                    plan.draws.append(Draw(other, plan.rows - 1, other.next_draw, False))
                    other.next_draw += 1
