"""The real stage service and remote executor in the simulation, over toy models."""

import asyncio
from array import array
from itertools import groupby

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.executor.remote import RemoteExecutor
from bellpull.engine.executor.roster import Post
from bellpull.engine.kv_cache.pools import size_pools
from bellpull.engine.loading.loaded_model import LoadedModel, RemoteStages
from bellpull.engine.service import Engine
from bellpull.engine.stage.service import LoadedLayers, Stage
from bellpull_schemas.stages import Hardware, Layers, StageOffer
from tests.support.simulation import (
    Node,
    SimulatedStages,
    World,
    entry_bytes,
    shared_card,
    shared_tracing,
    warmed_up,
)
from tests.support.toy import EOS, VOCABULARY, ToyModel

COSTS = (0.01, 0.001)
SLIDING_WINDOW = 20
PADDING = {"a": 0, "b": 8}  # of an entry, by numerics


class ToyHop(ToyModel):
    """Each hop runs the whole toy model, and hands its tokens on. If they differ from the next
    hop's, that one spoils its own, so a wrong page in any of them shows as wrong text."""

    def __init__(self, layers, numerics="a"):
        super().__init__(SLIDING_WINDOW * bool(layers.sliding_pages), bool(layers.states))
        self._is_first, self._padding = layers.first == 0, bytes(PADDING[numerics])

    def run(self, window):
        for one in window.imports:
            one.parts[0] = one.parts[0][len(self._padding) :]
        result = super().run(window)
        result.exported = [[self._padding + parts[0]] for parts in result.exported]
        if window.tokens and not self._is_first:
            pairs = zip(result.tokens, array("q", window.handoffs[0]), strict=True)
            result.tokens = [own if own == came else (own + 1) % VOCABULARY for own, came in pairs]
        result.handoffs = [array("q", result.tokens).tobytes()] if window.tokens else []
        return result


class ToyDevice:
    """A StageDevice. The model has a layer for each of `stages` stages."""

    threads = None
    loaded_share = 0.0

    def __init__(self, node, stages, costs, load_s, weights, numerics):
        self.loads = 0
        self._node, self._stages, self._costs, self._load_s = node, stages, costs, load_s
        self._weights, self._hardware = weights, Hardware("toy", numerics, 1 << 30, costs[0])

    def offer(self, stage, service):
        return StageOffer(stage, "host", service, "toy", self._weights, 0, self._hardware)

    def is_memory_short(self):
        return False

    async def load(self, layers):
        self.loads += 1
        await asyncio.sleep(self._load_s)
        self._node.stages = SimulatedStages(
            1, *self._costs, model=ToyHop(layers, self._hardware.numerics)
        )
        return LoadedLayers(
            self._node.stages, warmed_up(1, self._costs), layers.end == self._stages
        )


def add_stage(world, stages=2, costs=COSTS, load_s=0.3, weights="w", numerics="a"):
    node = Node(world.network)
    node.stages = SimulatedStages(1, *costs)  # until it has loaded
    node.service = Stage(node, "bellpull-stage", world.name("stage"))
    node.device = ToyDevice(node, stages, costs, load_s, weights, numerics)
    node.service.serve(node.device)
    return node


def _objection(offer):
    return None if offer.weights == "w" else "it has other weights"


def add_split_engine(
    world, devices="cpu,remote", config=None, kv_tokens=4096, layers=(0, False), costs=COSTS, **more
):
    """The node's `starting` ends when it serves."""
    devices = devices.split(",")
    count = len(devices)
    config = config or SchedulerConfig(4, min(count, 4), count, is_remote=True)
    pools, store = size_pools(config, kv_tokens, *layers), more.pop("store", None)
    node, name = Node(world.network), world.name("engine")
    node.stages = SimulatedStages(1, *costs)  # if it has none of its own
    node.service, node.executor = Engine(node, shared_tracing(), name), RemoteExecutor(node, name)
    hops = [
        [stage for stage, _ in run]
        for _, run in groupby(enumerate(devices), lambda d: d[0] if d[1] == "remote" else None)
    ]

    def layers_of(own):
        return Layers(own[0], own[-1] + 1, pools.pages, pools.sliding_pages, pools.states)

    def fingerprint():
        return "w-" + max(offer.hardware.numerics for offer in node.executor.offers.values())

    def current_entry_bytes():
        sizes = entry_bytes([len(own) for own in hops], pools)
        for stage, offer in node.executor.offers.items():
            for own in sizes.values():
                own[stage] += PADDING[offer.hardware.numerics] * bool(own[stage])
        return sizes

    async def start():
        roster, local, posts = node.executor.roster, {}, []
        while len(offers := roster.offers(_objection)) < devices.count("remote"):
            await asyncio.sleep(0.25)
        for hop, own in enumerate(hops):
            if devices[own[0]] == "remote":
                posts.append(Post(own[0], hop, layers_of(own), _objection, offers.pop(0)))
            else:
                node.stages = SimulatedStages(len(own), *costs, model=ToyHop(layers_of(own)))
                local[hop] = (node.stages, warmed_up(len(own), costs))
        roster.assign(posts)
        warm_up = await node.executor.connect(local)
        facts = ("toy", shared_card(), fingerprint(), frozenset([EOS]), 8192, config, pools)
        more["remote"] = RemoteStages(node.executor, 8, fingerprint, current_entry_bytes)
        more["entry_bytes"] = current_entry_bytes()
        node.service.serve(LoadedModel(*facts, node.executor, warm_up, **more), store)

    node.starting = asyncio.create_task(start())
    node.on_kill += [node.starting.cancel, node.executor.close]
    return node


async def split_fleet(devices="cpu,remote", spares=0, costs=COSTS, **options):
    """A world that is ready, its engine, and its stages: first those that the engine has taken."""
    world, count = World(), len(devices.split(","))
    stages = [add_stage(world, count, costs) for _ in range(devices.count("remote") + spares)]
    engine = add_split_engine(world, devices, costs=costs, **options)
    world.allocator()
    world.gateway()
    await world.ready()
    return world, engine, stages
