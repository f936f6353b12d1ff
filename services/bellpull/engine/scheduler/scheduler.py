"""Decides what goes into each window. It does no I/O, and knows nothing of weights.

There are no phases: each sequence's computed count chases its known count, under a budget of rows.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Literal, Protocol

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.manager import Memory
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.scheduler.chunks import ChunkSizer
from bellpull.engine.scheduler.slots import Slots
from bellpull.engine.sequence import (
    VOID,
    Draw,
    Drawn,
    Plan,
    Rows,
    Sequence,
    Span,
    State,
    TileKey,
)
from bellpull_schemas.messages import Failure, Finish

# After a late mask, so many of a sequence's rows wait for theirs. It doubles every time.
MASKS_FIRST = 8

Drafts = dict[Sequence, tuple[int, ...]]
Room = Callable[[Sequence, int], int]  # makes room for so many drafts, and says for how many it did


class Guesser(Protocol):
    def guess(self, decoders: list[Sequence], room: Room) -> Drafts | None:
        """Drafts for a window of these sequences, or None if it should wait for them."""


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        pools: PoolSizes,
        eos_tokens: frozenset[int],
        encoded: Mapping[TileKey, Rows],
        guesser: Guesser | None = None,
        is_memory_short: Callable[[], bool] = lambda: False,
    ) -> None:
        self.config = config
        self._slots = Slots(config)
        self.slots = self._slots.all
        self.group_of, self.honours = self._slots.group_of, self._slots.honours
        self.measure = self._slots.measure
        self.sequences: list[Sequence] = []  # oldest first, and spares last
        self.memory = Memory(config, pools, self.sequences, is_memory_short)
        self.chunks = ChunkSizer(config.window_tokens)
        self.in_flight: list[Plan] = []
        self.regroups = 0
        self.rows = 0  # of all windows so far
        self._eos_tokens = eos_tokens
        self._encoded = encoded
        self._guesser = guesser
        self._window_ids = count()
        self._next_group = 0
        self._prompt_turns = [0] * config.groups
        self._overtakes = 0  # of the oldest sequence, while it waits for pages

    def flying(self) -> set[Sequence]:
        """The sequences that have rows in flight."""
        return {span.sequence for plan in self.in_flight for span in plan.spans}

    def add(self, sequence: Sequence) -> None:
        """A sequence that has its slot yields."""
        if self.slots[sequence.slot].busy and not sequence.spare:
            self.end(next(s for s in self.sequences if s.slot == sequence.slot), "yielded")
        self._slots.occupy(sequence)
        self.sequences.append(sequence)
        self.sequences.sort(key=lambda s: s.spare)

    def end(self, sequence: Sequence, finish: Finish, error: Failure | None = None) -> None:
        self.memory.release(sequence)
        self._slots.vacate(sequence)
        self.sequences.remove(sequence)
        sequence.state, sequence.finish, sequence.error = State.DONE, finish, error

    def plans(self) -> Iterator[Plan]:
        """Every window that can start now. Submit each before asking for the next."""
        if self.config.regroup and self.config.groups > 1:
            self.regroups += self._slots.regroup(self.sequences, self.flying)
        idle_groups = 0
        while idle_groups < self.config.groups:
            preemptions = self.memory.preemptions
            self._admit()
            plan = self._plan(self._next_group)
            self._next_group = (self._next_group + 1) % self.config.groups
            # A preemption may have made room for a sequence of a group that was passed over.
            idle_groups = 0 if plan or self.memory.preemptions > preemptions else idle_groups + 1
            if plan:
                self.in_flight.append(plan)
                self.rows += plan.rows
                yield plan

    def commit(self, plan: Plan, results: list[Drawn]) -> None:
        """Takes in a finished window, and lists in `plan.kept` the draws that gave a token."""
        self.in_flight.remove(plan)
        for draw, drawn in zip(plan.draws, results, strict=True):
            sequence = draw.sequence
            if sequence.state is State.DONE or draw.position != sequence.position:
                continue
            if draw.drafts and draw.drafts[-1] != sequence.tokens[-1]:
                continue
            if drawn.token == VOID:
                self._miss_mask(draw)
                continue
            if draw.drafts:
                sequence.accepted += 1
                sequence.next_draw += 1
                if sequence.state is State.RUNNING:
                    self.memory.confirm(sequence, 1)
            plan.kept.append((draw, drawn))
            self._take_token(draw, drawn.token)

    def _take_token(self, draw: Draw, token: int) -> None:
        sequence, sampling = draw.sequence, draw.sequence.sampling
        sequence.position += 1
        if not draw.is_scored:
            sequence.tokens.append(token)
            # A grammar allows nothing after the end.
            if token in self._eos_tokens and (sampling.grammar or not sampling.ignore_eos):
                self.end(sequence, "stop")
                return
        if sequence.position >= sequence.limit:
            self.end(sequence, "length")

    def _miss_mask(self, draw: Draw) -> None:
        """The others have waited for it in vain, so for a while it waits by itself."""
        sequence = draw.sequence
        sequence.masks_first_until = draw.position + (MASKS_FIRST << sequence.late_masks)
        sequence.late_masks += 1
        if not draw.drafts:
            sequence.next_draw -= 1
            if sequence.state is State.RUNNING:
                self.memory.take_back_row(sequence)

    def _admit(self) -> None:
        """In order, so that a large request is not starved by small ones.

        One that is well within its share of the pages may overtake, but the oldest is overtaken
        no more often than there are slots.
        """
        blocked = None
        for sequence in self.sequences:
            if sequence.state is not State.WAITING or self.follows_a_sibling(sequence):
                continue
            passes_oldest = blocked is self.sequences[0]
            if passes_oldest and self._overtakes >= self.config.slots:
                return
            if blocked and not self.memory.has_claim(sequence):
                continue
            # One that was preempted with a draw in flight must first learn that token.
            if sequence.next_draw > len(sequence.tokens) or not self.memory.admit(sequence):
                blocked = blocked or sequence
            elif passes_oldest:
                self._overtakes += 1
            elif sequence is self.sequences[0]:
                self._overtakes = 0

    def follows_a_sibling(self, sequence: Sequence) -> bool:
        """Whether an older reply to the same prompt is about to read it for both."""
        if not sequence.before_first_draw:
            return False
        first = next(s for s in self.sequences if s.before_first_draw and s.is_sibling_of(sequence))
        return first is not sequence

    def _followers(self, leader: Sequence) -> list[Sequence]:
        if not leader.before_first_draw:
            return []
        waiting = (s for s in self.sequences if s.state is State.WAITING and s.before_first_draw)
        return [s for s in waiting if s.is_sibling_of(leader)]

    def waits_for(self, sequence: Sequence) -> Literal["image", "mask"] | None:
        """What keeps a running sequence's next row back, of the things made beside the windows."""
        if sequence.state is not State.RUNNING or not sequence.rows_left:
            return None
        if self._encoded_until(sequence) <= sequence.computed:
            return "image"
        return "mask" if sequence.waits_for_mask else None

    def _encoded_until(self, sequence: Sequence) -> int:
        ahead = (tile for tile in sequence.tiles if tile.end > sequence.computed)
        return next((t.start for t in ahead if t.key not in self._encoded), len(sequence.tokens))

    def _plan(self, group: int) -> Plan | None:
        flying = [plan for plan in self.in_flight if plan.group == group]
        members = [s for s in self.sequences if self.group_of(s.slot) == group and s.rows_left]
        plan = Plan(-1, group)
        # A group's decode rows travel together, because a second window would read the weights
        # a second time.
        if not any(other.decode_rows for other in flying):
            self._add_decoders(plan, members)
        # Prompt chunks follow each other, but only while that fills a stage that would idle.
        if plan.rows or not flying or len(self.in_flight) < self.config.stages:
            prompts = [s for s in members if s.state is State.RUNNING and not s.decoding]
            self._add_prompts(plan, [s for s in prompts if not s.spare])
            if not plan.prompt_rows:
                self._add_prompts(plan, [s for s in prompts if s.spare])
        if not plan.rows:
            return None
        self.memory.seal(plan)
        plan.id = next(self._window_ids)
        plan.fair_rows = min(plan.decode_rows, -(-len(self.sequences) // self.config.groups))
        return plan

    def _add_decoders(self, plan: Plan, members: list[Sequence]) -> None:
        writable = self.memory.make_writable
        decoders = [s for s in members if s.decoding and not s.waits_for_mask and writable(s)]
        drafts: Drafts | None = {}
        # Where a prompt is being read, no row is cheap enough to spend on a guess.
        if self._guesser and decoders and not any(map(self._is_reading, members)):
            drafts = self._guesser.guess(decoders, self.memory.room_for_drafts)
        if drafts is None:
            return
        for sequence in decoders:
            # Drafts share the prompts' budget, for which the stages' memory is sized.
            rows_left = self.config.window_tokens - plan.draft_rows
            self._add_span(plan, sequence, 1, True, drafts.get(sequence, ())[:rows_left])
        plan.decode_rows = len(decoders)

    def _is_reading(self, sequence: Sequence) -> bool:
        is_prompt = sequence.state is State.RUNNING and not sequence.decoding
        return is_prompt and not self.waits_for(sequence)

    def _add_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        """The shortest go first, but half the budget is kept for each owner's oldest in turn."""
        if not prompts:
            return
        budget = self.config.window_tokens - plan.draft_rows
        replying = (s for s in self.sequences if s.decoding and len(s.tokens) > s.prompt_length)
        if any(not s.spare for s in replying):
            budget = min(budget, self.chunks.rows(plan, max(s.computed for s in prompts)))
        owners = list(dict.fromkeys(s.owner for s in prompts))
        self._prompt_turns[plan.group] += 1
        owner = owners[self._prompt_turns[plan.group] % len(owners)]
        oldest = next(s for s in prompts if s.owner == owner)
        kept = self._ready_rows(oldest, (budget + 1) // 2)
        for sequence in sorted(prompts, key=lambda s: s.rows_left):
            if sequence is oldest:
                kept = 0
            if budget > kept:
                self.memory.catch_up(sequence)
                if rows := self._ready_rows(sequence, budget - kept):
                    self._add_chunk(plan, sequence, rows)
                    budget -= rows

    def _ready_rows(self, sequence: Sequence, most: int) -> int:
        end = min(self._encoded_until(sequence), self.memory.next_stop(sequence))
        rows = max(0, min(most, end - sequence.computed))
        if rows == sequence.rows_left and sequence.sampling.grammar:
            drawers = [s for s in self._followers(sequence) if sequence.spare or not s.spare]
            if any(s.waits_for_mask for s in (sequence, *drawers)):
                return 0
        return rows

    def _add_chunk(self, plan: Plan, sequence: Sequence, rows: int) -> None:
        start, end = sequence.computed, sequence.computed + rows
        for tile in sequence.tiles:
            first, last = max(start, tile.start), min(end, tile.end)
            if first < last:
                part = self._encoded[tile.key][first - tile.start : last - tile.start]
                plan.encoded.append((plan.rows + first - start, part))
        followers = self._followers(sequence) if rows == sequence.rows_left else []
        self._add_span(plan, sequence, rows, False)
        for other in followers:
            if not other.waits_for_mask and self.memory.fork(sequence, other):
                plan.draws.append(Draw(other, plan.rows - 1, other.next_draw, False))
                other.next_draw += 1

    def _add_span(
        self,
        plan: Plan,
        sequence: Sequence,
        rows: int,
        is_decode: bool,
        drafts: tuple[int, ...] = (),
    ) -> None:
        start = sequence.computed
        plan.spans.append(Span(sequence, start, rows + len(drafts), is_decode, drafts))
        self.memory.advance(sequence, rows, len(drafts))
        while sequence.next_draw <= start + rows and sequence.next_draw < sequence.limit:
            position = sequence.next_draw
            row = plan.rows + position - 1 - start
            plan.draws.append(Draw(sequence, row, position, position < len(sequence.tokens)))
            sequence.next_draw += 1
            sequence.preempted = False
        plan.rows += rows
        for guessed in range(1, len(drafts) + 1):
            position = start + rows + guessed
            plan.draws.append(Draw(sequence, plan.rows, position, False, drafts[:guessed]))
            plan.rows += 1
        plan.draft_rows += len(drafts)
        sequence.drafted += len(drafts)
