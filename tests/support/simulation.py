"""The real gateway, allocator and engine on a simulated clock, bus and model.

Everything follows from one seed, so a failure replays exactly.
"""

import asyncio
import logging
import random
import selectors
from collections import deque
from functools import cache, wraps
from itertools import pairwise

from bellpull.allocator.policy import SlotPolicy
from bellpull.allocator.service import Allocator
from bellpull.bus.base import Bus
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.pools import size_pools
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.scheduler.speculation.draft_model import LoadedDraft
from bellpull.engine.service import Engine
from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.diagnosis.entries import as_of_now
from bellpull.gateway.limits.context import Client, RequestContext
from bellpull.gateway.prompt.tokens import make_request
from bellpull.gateway.request import Origin
from bellpull.gateway.service import Gateway, GatewaySettings
from bellpull.telemetry import tracing
from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import SAMPLED, Pool, StageTiming
from testing.paced_model import paced_card
from tests.support.toy import ENTRY_BYTES, EOS, ToyModel, solo

shared_tracing = cache(lambda: tracing.Tracing("simulation"))
shared_card = cache(paced_card)


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Where a real loop would wait, this one moves its clock."""

    def __init__(self):
        self._now = 1000.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits for something else"
                loop._now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        future.set_result(function(*arguments))
        return future


def simulate(main):
    """Fails if any handler or callback raised, since the services would only log that."""
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(handler.format(record))
    logging.getLogger().addHandler(handler)
    try:
        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            return runner.run(asyncio.wait_for(main, 3600))
    finally:
        logging.getLogger().removeHandler(handler)
        assert not errors, errors[0]


class Network:
    def __init__(self, rng):
        self.rng = rng
        self.nodes = []
        self.drop = self.duplicate = self.reorder = 0.0  # chances, for each delivery
        self.held_until = 0.0  # nothing arrives before this
        self.hop_s = 0.0002
        self.log = []

    def send(self, sender, subject, data, headers):
        loop, rng = asyncio.get_running_loop(), self.rng
        for node in self.nodes:
            if subject not in node.subjects or not (sender.is_up and node.is_up):
                continue
            for _ in range((rng.random() >= self.drop) + (rng.random() < self.duplicate)):
                hop_s = self.hop_s + sender.hop_s + node.hop_s
                at = max(loop.time() + hop_s, self.held_until, node.last_arrival + 1e-7)
                if rng.random() < self.reorder:
                    at += rng.expovariate(2)
                else:
                    node.last_arrival = at
                self.log.append((at, subject, len(data)))
                loop.call_at(at, node.arrive, subject, data, headers)


class Node(Bus):
    def __init__(self, network):
        super().__init__()
        self.subjects = self._handlers
        self.is_up = True
        self.last_arrival = 0.0
        self.service = None
        self.hop_s = 0.0  # on top of the network's, to and from this node
        self.on_kill = []
        self._network = network
        network.nodes.append(self)

    def _send(self, subject, data, headers):
        self._network.send(self, subject, data, headers)

    async def lacks_subscriber(self, subject, message):
        return self.is_up and not any(subject in node.subjects for node in self._network.nodes)

    def arrive(self, subject, data, headers):
        if self.is_up:
            self.deliver(subject, data, headers)

    def kill(self):
        self.is_up = False
        self._network.nodes.remove(self)
        self.service.close()
        for close in self.on_kill:
            close()

    def open(self):
        pass

    async def close(self):
        pass


class SimulatedStages:
    """An executor on the simulated clock. `delays` adds seconds by (kind, stage)."""

    def __init__(self, stages, window_s, row_s, delays=(), model=None):
        self.delays = dict(delays)
        self._costs = (window_s, row_s)
        self.model = model or ToyModel()
        self.planned_ahead = 0
        self._sampled_at = {}
        self._free = [0.0] * stages
        self._last = 0.0
        self._held = None  # what it would have finished, while it hangs
        self._timers = deque()
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time

    def start(self, on_results):
        self._on_results = on_results

    def timings(self, rows):
        timings, at = [], self.now() + self.delays.get(("scheduler", None), 0)
        for stage, free in enumerate(self._free):
            answered = max(at, free) + 5e-5 + self.delays.get(("doorbell", stage), 0)
            received = answered + self.delays.get(("handoff", stage), 0)
            more_s = self.delays.get(("work", stage), 0) if rows else 0
            cpu = self._costs[0] + self._costs[1] * rows + more_s
            finished = received + cpu + self.delays.get(("descheduled", stage), 0)
            timings.append(StageTiming(at, free, answered, received, finished, cpu))
            at = self._free[stage] = finished
        return timings

    def submit(self, window):
        result = self.model.run(window)
        if SAMPLED in window.tokens:
            known = max(self._sampled_at[span.sequence] for span in window.spans)
            self._free[0] = max(self._free[0], known)
            self.planned_ahead += 1
        result.timings = self.timings(len(window.tokens))
        for parts in result.exported:
            parts += [b""] * (len(self._free) - 1)
        for output in window.outputs:
            self._sampled_at[output.sequence] = result.timings[-1].finished
        collected = result.timings[-1].finished + self.delays.get(("doorbell", None), 0)
        self._last = max(collected, self._last + 1e-7)
        self._timers.append(self._loop.call_at(self._last, self._finish, result))

    def _finish(self, result):
        self._timers.popleft()
        if self._held is None:
            self._on_results([result])
        else:
            self._held.append(result)

    def hang(self):
        self._held = self._held or []

    def go_on(self):
        held, self._held = self._held, None
        if held:
            self._on_results(held)

    def is_stuck(self):
        """However slow a window is, it makes progress."""
        return self._held is not None and bool(self._held or self._timers)

    def close(self):
        for timer in self._timers:
            timer.cancel()


def warmed_up(stages, costs, extra=()):
    return [(n, SimulatedStages(stages, *costs, extra).timings(n)) for n in (1, 8, 32)]


def entry_bytes(stages_by_hop, pools):
    used = zip(Pool, (pools.pages, pools.sliding_pages, pools.states), strict=True)
    return {
        pool: [ENTRY_BYTES[pool] * bool(size and not n) for k in stages_by_hop for n in range(k)]
        for pool, size in used
    }


def toy_draft(model=None, costs=(0.002, 0.0001)):
    """A draft model, which is always right unless its cache or `model` is wrong."""
    stages = SimulatedStages(1, *costs, model=model)
    return LoadedDraft(stages, warmed_up(1, costs), shared_card().vocabulary)


def toy_experts():
    """With these, a record waits for the lookups of its sequence's rows in flight."""
    return Experts(layers=[0], per_layer=1, used=1, slot_bytes=1, stages=[], slots=1)


class World:
    def __init__(self, seed=0):
        random.seed(seed)
        self.rng = random.Random(seed)
        self.network = Network(self.rng)
        self._serial = 0

    def name(self, kind):
        self._serial += 1
        return f"{kind}-{self._serial}"

    def nodes(self, kind):
        return [node for node in self.network.nodes if isinstance(node.service, kind)]

    def engine(
        self,
        config=None,
        kv_tokens=1 << 16,
        model="toy",
        fingerprint="w-a",
        context=8192,
        costs=(0.01, 0.001),
        extra=(),
        layers=(0, False),
        card=None,
        store=None,
        **more,
    ):
        """`layers` is the sliding window and whether some are recurrent."""
        node, config = Node(self.network), config or SchedulerConfig(4)
        node.stages = SimulatedStages(config.stages, *costs, extra, ToyModel(*layers))
        node.service = Engine(node, shared_tracing(), self.name("engine"))
        card = card or shared_card()
        facts = (model, card, fingerprint, frozenset([EOS]), context, config)
        pools = size_pools(config, kv_tokens, *layers)
        more["entry_bytes"] = entry_bytes([config.stages], pools)
        warm_up = warmed_up(config.stages, costs, extra)
        node.service.serve(LoadedModel(*facts, pools, node.stages, warm_up, **more), store)
        return node

    def allocator(self, policy=SlotPolicy.SPREAD, max_queue=256):
        node = Node(self.network)
        node.service = Allocator(node, shared_tracing(), policy, max_queue)
        return node

    def gateway(self, engine_wait_s=30.0):
        node = Node(self.network)
        settings = GatewaySettings(engine_wait_s=engine_wait_s)
        node.service = Gateway(node, shared_tracing(), settings, self.name("gateway"))
        return node

    @property
    def first_gateway(self):
        return self.nodes(Gateway)[0].service

    def metric(self, name):
        return self.first_gateway.metrics.registry.get_sample_value(f"bellpull_{name}")

    async def ready(self):
        while any(node.service.problem() for node in self.nodes(Gateway)):
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)

    def request(self, prompt, tokens, gateway=None, **options):
        gateway = gateway or self.nodes(Gateway)[0]
        return Request(gateway.service, self.name("request"), prompt, tokens, **options)


async def fleet(*engines, **allocator):
    """A world that is ready, with an engine for each set of options."""
    world = World()
    nodes = [world.engine(**options) for options in engines]
    world.allocator(**allocator)
    world.gateway(engine_wait_s=5)
    await world.ready()
    return world, nodes


def running(node):
    return [sequence.submit.request for sequence in node.service.instance.scheduler.sequences]


def stalled(gateway):
    gateway.tracker.flush()
    return list(gateway.log.stalled.values())


def simulated(test):
    """Runs an asynchronous test on the simulated clock."""

    @wraps(test)
    def run(*arguments, **named):
        simulate(test(*arguments, **named))

    return run


class Request:
    def __init__(
        self,
        gateway,
        name,
        prompt,
        tokens,
        n=1,
        seed=0,
        stop=None,
        eos=False,
        scored=False,
        tenant="",
        model=None,
        max_sequences=0,
        owner=None,
    ):
        self.name, self.gateway, self.prompt, self.stop, self.scored = (
            name,
            gateway,
            prompt,
            stop,
            scored,
        )
        self.texts, self.scores, self.ends = [""] * n, [[] for _ in range(n)], [0] * n
        self.error, self.state, self.times = None, None, []
        self.began = asyncio.get_running_loop().time()
        self._solo = lambda choice: solo(prompt, self._tokens, seed, choice, eos)
        self._eos, self._tokens = eos, tokens
        sampling = Sampling(seed=seed, ignore_eos=not eos, logprobs=0 if scored else None)
        client = Client(tenant, tenant if owner is None else owner, max_sequences=max_sequences)
        self._stats = gateway.tracker.begin(RequestContext(client, id=name), "POST /simulated")
        try:
            generation = make_request(
                *(gateway.catalog.find(model), tenant, [prompt], sampling, (stop,) if stop else ()),
                choices=n,
                max_tokens=tokens,
                scores_prompt=scored,
            )
            self._tokens = generation.token_limit(prompt)
            origin = Origin(name, client, tracing.context_from({}), self.began)
            self.state = gateway.requests.start(generation, origin)
        except ApiError as error:
            self.error = error
        self.task = asyncio.create_task(self._read())

    async def _read(self):
        try:
            while self.state and not self.state.is_done:
                for delta in await self.state.deltas():
                    self.texts[delta.index] += delta.text
                    self.scores[delta.index] += delta.scored
                    self.ends[delta.index] += delta.finish is not None
                    self.times.append(asyncio.get_running_loop().time())
        except ApiError as error:
            self.error = error
        self.ended = asyncio.get_running_loop().time()
        self._stats.end(self.error.status if self.error else 200, "")

    def __await__(self):
        yield from self.task.__await__()
        return self

    def leave(self):
        if self.state and not self.task.done():
            self.gateway.requests.fail(self.state, ApiError(499, "the client left"))

    def check(self):
        """It ended once with its fault-free text, or with an error after a beginning of that."""
        for choice, text in enumerate(self.texts):
            tokens = self._solo(choice)
            shown = tokens[:-1] if self._eos and tokens[-1] == EOS else tokens
            expected = "".join(f" w{token}" for token in shown)
            expected = expected.partition(self.stop)[0] if self.stop else expected
            if self.error:
                assert expected.startswith(text)
                assert self.ends[choice] <= 1
            else:
                assert (text, self.ends[choice]) == (expected, 1)
            if self.scored:
                scores = self.scores[choice]
                assert [s.token for s in scores] == (self.prompt + tokens)[: len(scores)]
                assert all(s.logprob.value == -s.token for s in scores[1:])
                assert self.error or len(scores) > len(self.prompt)

    @property
    def first_token_s(self):
        return self.times[0] - self.began

    @property
    def longest_gap_s(self):
        return max(later - earlier for earlier, later in pairwise(self.times))

    def summary(self, gateway=None):
        """As that gateway has it, or None."""
        self.gateway.tracker.flush()
        log = (gateway.service if gateway else self.gateway).log
        found = log.find(self.name, lambda tenant: True, 1)
        return as_of_now(found[0], is_heard=True) if found else None

    def stalls(self):
        return [seen.stall for seen in self.summary().stalls]

    def lost_s(self):
        lost = {}
        for loss in (loss for stall in self.stalls() for loss in stall.losses):
            lost[loss.cause, loss.stage] = (
                lost.get((loss.cause, loss.stage), 0) + loss.lost_ms / 1e3
            )
        return lost
