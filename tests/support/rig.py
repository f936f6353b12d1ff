"""A scheduler over the toy model, moved on by hand one window at a time."""

from collections import deque

from bellpull.engine.kv_cache.pools import size_pools
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import VOID, Drawn, Sequence
from bellpull_schemas.messages import Sampling
from tests.support.toy import EOS, ToyModel


class Rig:
    def __init__(self, shape, pages=1000, window=0, recurrent=False, guesser=None):
        self.encoded = {}
        pools = size_pools(shape, pages * 16, window, recurrent)
        self.scheduler = Scheduler(shape, pools, frozenset([EOS]), self.encoded, guesser)
        self.memory = self.scheduler.memory
        self.pool = self.memory.pool
        self.model = ToyModel(window, recurrent)
        self.flying = deque()
        self.plans = []
        self.reported = {}
        self.is_late = lambda draw: False

    def add(self, prompt, tokens, slot=None, request=None, choice=0, **options):
        if slot is None:
            slot = next(n for n, s in enumerate(self.scheduler.slots) if not s.busy)
        number, tenant = len(self.reported), options.pop("tenant", "")
        position = options.pop("position", len(prompt))
        eos, grammar = options.pop("eos", False), options.pop("grammar", "")
        sampling = Sampling(ignore_eos=not eos, grammar=grammar)
        sequence = Sequence(
            *(("g", number), request or f"r{number}", choice, tenant, sampling),
            *(list(prompt), len(prompt), len(prompt) + tokens, position, slot),
            **options,
        )
        self.scheduler.add(sequence)
        self.reported[sequence] = []
        return sequence

    def launch(self):
        for plan in self.scheduler.plans():
            tokens = zip(plan.draws, self.model.run(plan), strict=True)
            results = [Drawn(VOID if self.is_late(draw) else token, None) for draw, token in tokens]
            self.flying.append((plan, results))
            self.plans.append(plan)
        self.memory.check()
        sequences = self.scheduler.sequences
        is_waiting = any(s.waits_for_mask or self.scheduler.waits_for(s) for s in sequences)
        assert self.flying or is_waiting or not sequences, "stuck"

    def step(self):
        self.launch()
        if self.flying:
            plan, results = self.flying.popleft()
            self.scheduler.commit(plan, results)
            for draw, drawn in plan.kept:
                self.reported[draw.sequence].append(drawn.token)

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.sequences and not self.flying:
                self.memory.check()
                return
            self.step()
        raise AssertionError("no end")

    def complete(self, prompt, tokens, **options):
        sequence = self.add(prompt, tokens, **options)
        self.finish()
        return sequence

    @property
    def rows(self):
        return sum(plan.rows for plan in self.plans)
