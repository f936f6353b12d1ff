"""The simulation's traffic and faults, on engines that have remote stages and a store of pages."""

import asyncio
from collections import Counter

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull.engine.service import Engine
from bellpull.engine.stage.service import Stage
from tests.fleet.test_simulation import FAULTY_S, Scenario, play_seeds
from tests.support.simulation import toy_draft, toy_experts
from tests.support.toy import words
from tests.support.toy_stages import SLIDING_WINDOW, add_split_engine, add_stage
from tests.support.toy_store import ToyStore

DEVICES = ["cpu,remote", "remote,cpu", "remote,remote", "cpu,remote,cpu", "remote,cpu,cpu,remote"]


class SplitScenario(Scenario):
    # After an outage, the stages first finish the windows that they have, each of up to 6 s.
    engine_wait_s = 45

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.devices = rng.choice(DEVICES)
        self.stages = len(self.devices.split(","))
        self.costs = (0.12 / self.stages, 0.001)
        self.layers = rng.choice([(0, False), (SLIDING_WINDOW, False), (0, True)])
        self.store = ToyStore() if rng.random() < 0.7 else None
        for _ in range(rng.choice([0, 0, 1])):
            self.add(Stage)

    def add(self, kind):
        rng, world = self.rng, self.world
        if kind is Stage:
            add_stage(world, self.stages, self.costs, rng.choice([0.05, 1.0]))
        elif kind is Engine:
            needed = self.devices.count("remote") * (len(world.nodes(Engine)) + 1)
            for _ in range(needed - len(world.nodes(Stage))):
                self.add(Stage)
            slots, rows = rng.choice([2, 5]), rng.choice([16, 64])
            config = SchedulerConfig(
                slots, 2, self.stages, rows, is_remote=True, chooses_groups=True
            )
            add_split_engine(
                *(world, self.devices, config, rng.choice([160, 1024]), self.layers, self.costs),
                store=self.store,
                speculation=Speculation(3, toy_draft()) if rng.random() < 0.3 else None,
                experts=toy_experts() if self.has_experts else None,
            )
        else:
            super().add(kind)

    def prompt(self):
        """Long and alike, so that one engine finds what another has stored."""
        return words(self.rng.randint(30, 100), self.rng.randrange(2)) + words(3, self.rng.random())

    async def fault(self):
        rng = self.rng
        if self.store is None or rng.random() < 0.8:
            return await super().fault()
        await asyncio.sleep(rng.uniform(0, FAULTY_S))
        for key in list(self.store.entries):
            if rng.random() < 0.2:
                del self.store.entries[key]
        self.store.is_broken, self.store.answer_s = rng.choice(
            [(True, 0), (False, 0.2), (False, 5)]
        )
        await asyncio.sleep(rng.uniform(0, 2))
        self.store.is_broken, self.store.answer_s = False, 0.0001
        return None

    def slowable(self):
        return self.engines() + self.world.nodes(Stage)

    def engines(self):
        return [node for node in self.world.nodes(Engine) if node.starting.done()]

    def counts(self):
        return Counter(
            epochs=sum(node.executor.roster.epoch > 1 for node in self.engines()),
            reads=self.store.reads if self.store else 0,
        )


def test_every_request_ends_once_with_its_own_text(request):
    seeds, seen = play_seeds(request, SplitScenario, share=1 / 2)
    if len(seeds) >= 150:
        kinds = (200, 499, "recoveries", "preemptions", "hangs", "epochs", "reads")
        assert all(seen[what] for what in kinds)
