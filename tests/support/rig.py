"""A scheduler over the toy model, moved on by hand one window at a time."""

from collections import Counter, deque

import msgspec

from bellpull.engine.kv_cache.pools import size_pools
from bellpull.engine.scheduler.image_cache import ImageCache
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Sequence
from bellpull_schemas.messages import Attempt, Submit
from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import NO_TOKEN, StageTiming, Window
from tests.support.toy import EOS, ToyModel

TILE_TOKENS = 12


def check_pools(scheduler):
    """No page has leaked or is in two places, by the page lists of the live sequences."""
    kv_cache, sequences = scheduler.kv_cache, scheduler.sequences
    holdings = {kv_cache.pool: [s.kv.pages for s in sequences]}
    for partial in filter(None, (kv_cache.sliding, kv_cache.states)):
        holdings[partial.pool] = map(partial.held_by, sequences)
    for pool, tables in holdings.items():
        assert Counter(page for table in tables for page in table) == pool.holders
        assert sorted([*pool._free, *pool.holders, *pool._idle]) == list(range(pool.touched))
    assert kv_cache.running == sum(s.is_running for s in sequences)


class Rig:
    def __init__(self, config, pages=1000, window=0, recurrent=False, drafter=None, vision=None):
        self.images = ImageCache(vision)
        pools = size_pools(config, pages * 16, window, recurrent)
        self.scheduler = Scheduler(config, pools, frozenset([EOS]), self.images, drafter)
        self.kv_cache, self.mask_waits = self.scheduler.kv_cache, self.scheduler.mask_waits
        self.pool = self.kv_cache.pool
        self.model = ToyModel(window, recurrent)
        self.results = deque()
        self.batches = []
        self.reported = {}
        self.accepted = self.late_masks = 0
        self.is_late = lambda sequence, output: False
        self.seconds = lambda batch: 0.0  # with windows of unknown length, none is planned ahead
        self.mask_at = {}

    def add(self, prompt, tokens, slot=None, request=None, choice=0, **options):
        if slot is None:
            slot = next(n for n, s in enumerate(self.scheduler.slots.all) if not s.busy)
        number, tenant = len(self.reported), options.pop("tenant", "")
        attempt = Attempt(number, choice, [], options.pop("position", len(prompt)))
        eos, grammar = options.pop("eos", False), options.pop("grammar", "")
        sampling = Sampling(ignore_eos=not eos, grammar=grammar)
        submit = Submit(
            *("g", request or f"r{number}", "toy", "", tenant),
            *(prompt, [], tokens, sampling, [attempt]),
            **options,
        )
        sequence = Sequence(number, submit, attempt, slot, 1 << 20)
        self.scheduler.add(sequence)
        self.reported[sequence] = []
        return sequence

    def give_mask(self, sequence):
        self.mask_at[sequence] = len(sequence.tokens)
        self.mask_waits.arrived(sequence, len(sequence.tokens))

    def launch(self):
        for batch in self.scheduler.schedule():
            for sequence, span in zip(batch.sequences, batch.window.spans, strict=True):
                # The KV cache has made room for no row beyond one whose token is not yet known.
                assert span.position <= sequence.kv.computed
            # As bytes, so that the model can learn nothing but what the window says.
            sent = msgspec.msgpack.encode(batch.window)
            result = self.model.run(msgspec.msgpack.decode(sent, type=Window))
            for index, sequence in enumerate(batch.recipients):
                if self.is_late(sequence, batch.window.outputs[index]):
                    result.tokens[index] = NO_TOKEN
                    self.late_masks += 1
            result.timings = [StageTiming(0, 0, 0, 0, self.seconds(batch), 0)]
            self.results.append(result)
            self.batches.append(batch)
        check_pools(self.scheduler)
        sequences, waits_for = self.scheduler.sequences, self.scheduler.planner.waits_for
        is_waiting = any(self.mask_waits.is_waiting(s) or waits_for(s) for s in sequences)
        assert self.results or is_waiting or not sequences, "stuck"

    def step(self):
        self.launch()
        if self.results:
            batch, result, _, kept, accepted = self.scheduler.commit(self.results.popleft(), 0.0)
            self.accepted += len(accepted)
            for index in kept:
                self.reported[batch.recipients[index]].append(result.tokens[index])

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.sequences and not self.results:
                check_pools(self.scheduler)
                return
            self.step()
        raise AssertionError("no end")

    def complete(self, prompt, tokens, **options):
        sequence = self.add(prompt, tokens, **options)
        self.finish()
        return sequence

    @property
    def rows(self):
        return sum(batch.rows for batch in self.batches)
