"""Random traffic under random faults. `--seeds 0:10000` runs others, and `--seeds 17:18` one."""

import asyncio
import math
from collections import Counter
from unittest.mock import patch

import pytest

from bellpull.allocator.policy import SlotPolicy
from bellpull.allocator.service import Allocator
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler import scheduler as scheduling
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull.engine.service import Engine
from bellpull.gateway.service import Gateway
from tests.support.rig import check_pools
from tests.support.simulation import World, simulate, toy_draft, toy_experts
from tests.support.toy import words

FAULTY_S = 2.5
SHAPES = [(1, 1, 1), (2, 1, 1), (4, 2, 2), (6, 3, 2)]


class Scenario:
    engine_wait_s = 20

    def __init__(self, seed):
        self.world = World(seed)
        self.rng = self.world.rng
        self.requests = []
        self.has_experts = seed % 8 in (2, 4)
        self.slowed, self.hangs = set(), 0
        self.may_fail = set()  # statuses that this run gives a reason for
        self.max_queue = self.rng.choice([1, 100, 100, 100])

    def add(self, kind):
        rng = self.rng
        if kind is Engine:
            config = SchedulerConfig(*rng.choice(SHAPES), window_tokens=rng.choice([16, 64]))
            self.world.engine(
                config,
                rng.choice([80, 128, 1024]),
                costs=(0.12 / config.stages, 0.001),
                layers=rng.choice([(0, False), (0, False), (20, False), (0, True)]),
                speculation=Speculation(3, toy_draft()) if rng.random() < 0.3 else None,
                experts=toy_experts() if self.has_experts else None,
            )
        elif kind is Allocator:
            self.world.allocator(rng.choice(list(SlotPolicy)), self.max_queue)
        else:
            self.world.gateway(engine_wait_s=self.engine_wait_s)

    def engines(self):
        return self.world.nodes(Engine)

    def slowable(self):
        return self.engines()

    def prompt(self):
        return words(self.rng.randint(0, 40), self.rng.randrange(2)) + words(3, self.rng.random())

    def counts(self):
        return Counter()

    async def client(self):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, FAULTY_S))
        gateways = [node for node in self.world.nodes(Gateway) if node.service.catalog.served()]
        if not gateways:
            return
        request = self.world.request(
            self.prompt(),
            rng.randint(1, 24),
            rng.choice(gateways),
            n=rng.choice([1, 1, 3]),
            seed=rng.randrange(1000),
            stop=rng.choice([None, None, "7 w"]),
            eos=True,
            scored=rng.random() < 0.15,
            tenant=rng.choice("ab"),
        )
        self.requests.append(request)
        if rng.random() < 0.15:
            asyncio.get_running_loop().call_later(rng.uniform(0, 2), request.leave)
        await request

    async def fault(self):
        rng, network = self.rng, self.world.network
        await asyncio.sleep(rng.uniform(0, FAULTY_S))
        fault = rng.choice(
            [
                "drop",
                "duplicate",
                "reorder",
                "hold",
                "partition",
                "kill",
                "kill",
                "drain",
                "overlap",
                "hang",
                "slow bus",
                "slow windows",
            ]
        )
        node, lasts_s = rng.choice(network.nodes), rng.uniform(0, 4)
        if fault in ("drop", "duplicate", "reorder"):
            setattr(network, fault, rng.choice([0.05, 0.3, 0.8]))
            await asyncio.sleep(lasts_s)
            setattr(network, fault, 0)
        elif fault == "hold":
            network.held_until = asyncio.get_running_loop().time() + lasts_s
        elif fault == "slow bus":
            network.hop_s = rng.choice([0.3, 0.85])  # and it stays so
        elif fault in ("hang", "slow windows"):
            await self.slow_down(rng.choice(self.slowable() or [None]), fault, 3 * lasts_s)
        elif fault == "partition":
            node.is_up = False
            await asyncio.sleep(lasts_s)
            node.is_up = node in network.nodes
        elif fault == "overlap":
            self.add(Allocator)
        elif len(network.nodes) > 1:
            if fault == "drain" and hasattr(node.service, "drain"):
                await node.service.drain(lasts_s / 4)
                node.service.close()
            if node in network.nodes:
                node.kill()
            for request in self.requests:
                if request.gateway is node.service:
                    request.leave()  # its connection breaks
            await asyncio.sleep(lasts_s)
            if isinstance(node.service, Engine) and rng.random() < 0.1:
                self.may_fail.add(503)
            else:
                self.add(type(node.service))

    async def slow_down(self, node, fault, seconds):
        if node is None or node in self.slowed:
            return
        self.slowed.add(node)
        if fault == "hang":
            node.stages.hang()
        else:
            node.stages.delays["work", 0] = 6.0
        await asyncio.sleep(seconds)
        if node in self.world.network.nodes:
            assert fault == "hang" or not node.service.is_hung
            self.hangs += node.service.is_hung
            node.stages.delays.clear()
            node.stages.go_on()

    async def run(self):
        rng, world = self.rng, self.world
        for kind in [Engine] * rng.randint(1, 2) + [Gateway] * rng.randint(1, 2) + [Allocator]:
            self.add(kind)
        await world.ready()
        clients = [self.client() for _ in range(rng.randint(2, 6))]
        await asyncio.gather(*clients, *(self.fault() for _ in range(rng.randint(1, 4))))

        self.may_fail |= {499, 429} if self.max_queue == 1 else {499}
        for request in self.requests:
            request.check()
            assert not request.error or request.error.status in self.may_fail, request.error
        schedulers = [node.service.instance.scheduler for node in self.engines()]
        for _ in range(40):
            if any(scheduler.sequences for scheduler in schedulers):
                await asyncio.sleep(0.25)
        for scheduler in schedulers:
            assert not any(slot.busy for slot in scheduler.slots.all)
            check_pools(scheduler)
        seen = Counter(r.error.status if r.error else 200 for r in self.requests)
        seen += self.counts()
        seen["hangs"] = self.hangs
        seen["ahead"] = sum(node.stages.planned_ahead for node in self.engines())
        seen["preemptions"] = sum(scheduler.kv_cache.preemptions for scheduler in schedulers)
        for node in world.nodes(Gateway):
            value = node.service.metrics.registry.get_sample_value
            assert value("bellpull_sequences") == 0
            seen["yields"] += int(value("bellpull_yields_total"))
            seen["recoveries"] += int(value("bellpull_recoveries_total"))
        assert seen["yields"] < 100
        await self.check_logs()
        return seen

    async def check_logs(self):
        """Every gateway comes to have the same summary of each request, and its times add up."""
        gateways = self.world.nodes(Gateway)
        requests = [r for r in self.requests if any(r.gateway is n.service for n in gateways)]
        a_round_s = 2 * self.world.network.hop_s + 0.5
        for _ in range(40):
            await asyncio.sleep(a_round_s)
            if not any(n.service.tracker.open or n.service.log_sync.behind for n in gateways):
                break
        await asyncio.sleep(a_round_s)
        for node in gateways:
            tracker = node.service.tracker
            assert (tracker.open, tracker.queued, tracker.running) == ({}, 0, 0)
        for request in requests:
            summary, took_ms = request.summary(), 1e3 * (request.ended - request.began)
            assert all(request.summary(node) == summary for node in gateways)
            assert sum(summary.phase_ms.values()) == pytest.approx(took_ms, abs=1)
            assert not summary.wait
            assert not any(seen.stall.is_ongoing for seen in summary.stalls)


async def play(seed, kind=Scenario):
    scenario = kind(seed)
    # These windows are slow, so that faults fall inside them. Some seeds plan them ahead anyway.
    with patch.object(scheduling, "LEAST_GAP_SHARE", 1e-9 if seed % 4 == 2 else 1):
        return await scenario.run(), scenario.world.network.log


def play_seeds(request, kind, share=1.0):
    """Returns the seeds that were played, the first `share` of --seeds, and what happened."""
    seeds = range(*map(int, request.config.getoption("--seeds").split(":")))
    seeds, seen = seeds[: math.ceil(share * len(seeds))], Counter()
    for seed in seeds:
        try:
            seen += simulate(play(seed, kind))[0]
        except Exception as error:
            error.add_note(f"replay with --seeds {seed}:{seed + 1}")
            raise
    print(f"{len(seeds)} seeds: {dict(seen)}")
    return seeds, seen


def test_every_request_ends_once_and_nothing_leaks(request):
    """A slot that is booked twice raises inside the scheduler, which fails the run."""
    seeds, seen = play_seeds(request, Scenario)
    if len(seeds) >= 300:
        kinds = (200, 429, 499, 503, "recoveries", "preemptions", "yields", "hangs", "ahead")
        assert all(seen[what] for what in kinds)


@pytest.mark.parametrize("seed", [1508, 1575, 2414, 3283])
def test_two_allocators_do_not_pass_slots_to_and_fro(seed):
    assert simulate(play(seed))[0]["yields"] > 0


def test_a_seed_replays_exactly():
    assert simulate(play(5)) == simulate(play(5)) != simulate(play(6))
