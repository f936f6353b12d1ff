"""Makes windows, and takes in their results. It does no I/O, and knows nothing of weights.

There are no phases: each sequence's computed count chases the count of its known tokens, under a
budget of rows. That one rule gives chunked prefill, prefix hits and recovery from preemption.
"""

from collections import deque
from collections.abc import Callable, Iterator

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.manager import KVCacheManager, NoKVCache
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.scheduler.admission import Admission
from bellpull.engine.scheduler.batch import Batch, FinishedBatch
from bellpull.engine.scheduler.groups import GroupChooser
from bellpull.engine.scheduler.image_cache import ImageCache
from bellpull.engine.scheduler.mask_waits import MaskWaits
from bellpull.engine.scheduler.planner import Drafter, Planner
from bellpull.engine.scheduler.slots import Slots
from bellpull.engine.scheduler.token_rules import TokenRules
from bellpull.engine.sequence import Sequence
from bellpull_schemas.messages import Failure, Finish
from bellpull_schemas.window import NO_TOKEN, NewSequence, Window, WindowResult

# About how long a stage idles between two decode windows: two wake-ups, and Python for each row.
GAP_S = 100e-6
GAP_PER_ROW_S = 4e-6
# Planning ahead removes that gap, but a new prompt then waits for one more window. So it is done
# only where the gap is at least this share of a window's time, as on a GPU.
LEAST_GAP_SHARE = 0.02


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        pools: PoolSizes,
        eos_tokens: frozenset[int],
        images: ImageCache,
        drafter: Drafter | None = None,
        is_memory_short: Callable[[], bool] = lambda: False,
        suppressed_tokens: frozenset[int] = frozenset(),
        group_chooser: GroupChooser | None = None,
    ) -> None:
        self.config = config
        self.slots = Slots(config)
        self.sequences: list[Sequence] = []  # oldest first, and spares last
        manager = NoKVCache if config.is_encoder else KVCacheManager
        self.kv_cache = manager(config, pools, self.sequences, is_memory_short)
        self.admission = Admission(self.sequences, self.kv_cache, config.slots)
        self.mask_waits = MaskWaits()
        self.planner = Planner(
            config, self.sequences, self.kv_cache, self.admission, self.mask_waits, images, drafter
        )
        self.in_flight: deque[Batch] = deque()
        self.ended: list[Sequence] = []  # until the caller removes them
        self.rows = 0  # of all windows so far
        self._rules = TokenRules(eos_tokens, suppressed_tokens)
        self._images = images
        self._drafter = drafter
        self._group_chooser = group_chooser
        self._next_window = 0
        self._next_group = 0
        # What the next window tells the core.
        self._added: dict[Sequence, None] = {}
        self._removed: list[int] = []

    def add(self, sequence: Sequence) -> None:
        """If its slot is busy, the sequence that has it yields."""
        if self.slots.all[sequence.slot].busy and not sequence.submit.spare:
            self.end(next(s for s in self.sequences if s.slot == sequence.slot), "yielded")
        self.slots.occupy(sequence)
        self.sequences.append(sequence)
        self.sequences.sort(key=lambda s: s.submit.spare)
        self.mask_waits.add(sequence)
        self._added[sequence] = None

    def end(self, sequence: Sequence, finish: Finish, error: Failure | None = None) -> None:
        self.kv_cache.release(sequence)
        self.slots.vacate(sequence)
        self.sequences.remove(sequence)
        self.mask_waits.remove(sequence)
        if self._drafter:
            self._drafter.forget(sequence)
        # The core may hold a grammar's masks for a sequence that no window has named.
        if sequence not in self._added or sequence.submit.sampling.grammar:
            self._removed.append(sequence.id)
        self._added.pop(sequence, None)
        sequence.end(finish, error)
        self.ended.append(sequence)

    def start_over(self) -> None:
        """Once all sequences have ended: the windows in flight and the KV cache are lost."""
        self.in_flight.clear()
        self.kv_cache.clear()

    def choose_groups(self) -> None:
        if self._group_chooser and self.config.chooses_groups:
            decoding, slots = sum(s.is_decoding for s in self.sequences), self.slots
            slots.divide_into(self._group_chooser.choose(slots.groups, decoding, len(slots.all)))
            self._next_group %= slots.groups

    def sequences_in_flight(self) -> set[Sequence]:
        return {sequence for batch in self.in_flight for sequence in batch.sequences}

    def schedule(self) -> Iterator[Batch]:
        """Every window that can start now. Submit each before asking for the next."""
        if self.slots.needs_regroup:
            self.slots.regroup(self.sequences, self.sequences_in_flight())
        idle_groups = 0
        while idle_groups < self.slots.groups:
            preemptions = self.kv_cache.preemptions
            self.admission.admit_waiting()
            batch = self._plan(self._next_group)
            self._next_group = (self._next_group + 1) % self.slots.groups
            # A preemption may have made room for a sequence of a group that was passed over.
            has_preempted = self.kv_cache.preemptions > preemptions
            idle_groups = 0 if batch.rows or has_preempted else idle_groups + 1
            if batch.rows:
                self._seal(batch)
                yield batch

    def _plan(self, group: int) -> Batch:
        batch = Batch(Window(self._next_window), group)
        earlier = [other for other in self.in_flight if other.group == group]
        # A group's decode rows travel together, because a second window would read all the weights
        # a second time.
        if not any(other.decode_rows for other in earlier):
            self.planner.add_decode_rows(batch, self._members(group))
        elif members := self._members_to_plan_ahead(earlier):
            self.planner.add_decode_rows_ahead(batch, members)
            return batch
        # Prefill chunks follow each other, but only while that fills a stage that would idle.
        chunks = self._group_chooser.chunks_in_flight if self._group_chooser else self.config.stages
        chunks += self.config.is_encoder  # no stream waits behind it, and no stage waits for Python
        has_room = batch.rows or not earlier or len(self.in_flight) < chunks
        if has_room and batch.decode_rows < len(self.sequences):
            self.planner.add_prefill_rows(batch, self._members(group))
        return batch

    def _members(self, group: int) -> list[Sequence]:
        if self.slots.groups == 1:
            return list(self.sequences)
        own = self.slots.slots_of(group)
        return [sequence for sequence in self.sequences if sequence.slot in own]

    def _members_to_plan_ahead(self, earlier: list[Batch]) -> list[Sequence]:
        """A group's sequences if their next window should not wait for the one in flight."""
        if self.config.is_remote:
            return []  # the first stage would have to hear from the last one what it has sampled
        previous, window_s = earlier[0], self.planner.chunks.decode_s
        gap_s = GAP_S + GAP_PER_ROW_S * previous.rows
        if len(earlier) > 1 or previous.draft_rows or not 0 < window_s <= gap_s / LEAST_GAP_SHARE:
            return []
        # Prefill and regrouping need the pause between two windows.
        if self.slots.needs_regroup or not all(s.is_decoding for s in self.sequences):
            return []
        # Exactly one token of each must be in flight. A forked reply may have a second one, in
        # another group's window.
        members = self._members(previous.group)
        if any(s.next_output != len(s.tokens) + 1 for s in members):
            return []
        # Masks and drafts are made from the token that is still being sampled.
        if self.mask_waits and any(s.submit.sampling.grammar for s in members):
            return []
        return [] if self._drafter and self._drafter.expects_drafts(members) else members

    def _seal(self, batch: Batch) -> None:
        window = batch.window
        window.removed, self._removed = self._removed, []
        submit = None
        for s in self._added:
            new = NewSequence(s.id, s.tokens[s.prompt_length :], s.prompt_length, None)
            new.choice, new.grids = s.attempt.choice, self._images.grids(s)
            if uses := s.submit.adapters:
                new.adapters = [(self.config.adapters.index(u.digest), u.scale) for u in uses]
            if s.submit is not submit:
                submit, new.tokens = s.submit, list(s.tokens)
                new.sampling = self._rules.for_core(submit.sampling)
            window.added.append(new)
        self._added.clear()
        self.kv_cache.seal(window, [] if batch.is_ahead else batch.sequences)
        batch.fair_rows = min(batch.decode_rows, -(-len(self.sequences) // self.slots.groups))
        self.in_flight.append(batch)
        self.rows += batch.rows
        self._next_window += 1

    def commit(self, result: WindowResult, collected: float) -> FinishedBatch:
        """Gives the sequences the tokens of the oldest window in flight."""
        batch = self.in_flight.popleft()
        self.planner.chunks.learn(batch, sum(t.finished - t.answered for t in result.timings))
        if self._group_chooser:
            self._group_chooser.learn(batch, result, collected)
        finished = FinishedBatch(batch, result, collected, [], [])
        if batch.recipients and batch.recipients[0].submit.texts:
            self._commit_vectors(batch.recipients, result.vectors[0])
            return finished
        outputs = zip(batch.recipients, batch.window.outputs, result.tokens, strict=True)
        for index, (sequence, output, token) in enumerate(outputs):
            if sequence.finish or output.position != sequence.position:
                continue
            # Planning moved `next_output` past every output but those of drafts' rows. Such a one
            # counts only if its row's draft is the token that was sampled just before it.
            follows_draft = output.position == sequence.next_output
            if follows_draft and batch.window.tokens[output.row] != sequence.tokens[-1]:
                continue
            if token == NO_TOKEN:
                self._miss_mask(sequence, follows_draft)
                continue
            if follows_draft:
                finished.accepted.append(sequence)
                sequence.expect_output()
                self.kv_cache.confirm_row(sequence)
            finished.kept.append(index)
            sequence.take_token(token)
            if output.scored < 0 and self._rules.ends_reply(token, sequence.submit.sampling):
                self.end(sequence, "stop")
            elif sequence.position >= sequence.limit:
                self.end(sequence, "length")
            elif sequence.next_output > sequence.position and output.scored < 0:
                self.kv_cache.confirm_row(sequence)  # this token's row was planned ahead
        if self._drafter:
            self._drafter.take_drafts(batch, result)
        return finished

    def _commit_vectors(self, recipients: list[Sequence], vectors: bytes) -> None:
        size = len(vectors) // len(recipients)
        for at, sequence in zip(range(0, len(vectors), size), recipients, strict=True):
            if not sequence.finish and sequence.take_vector(vectors[at : at + size]):
                self.end(sequence, "stop")

    def _miss_mask(self, sequence: Sequence, follows_draft: bool) -> None:
        self.mask_waits.came_late(sequence, sequence.position)
        if not follows_draft:  # a draft's row was never counted as computed
            sequence.cancel_output()
            if sequence.is_running:
                self.kv_cache.take_back_row(sequence)
