"""All that an engine needs of a model that is ready to run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.executor.base import Executor, WarmUp
from bellpull.engine.executor.remote import RemoteExecutor
from bellpull.engine.images.queue import TileEncoder
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.room import Footprint
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull_schemas.cards import ModelCard
from bellpull_schemas.hosts import ModelFacts
from bellpull_schemas.window import Pool


class Threads(NamedTuple):
    """An engine's compute threads on the CPU."""

    most: int
    cores: list[int]  # on which they may run
    is_fixed: bool  # by --threads
    use_share: Callable[[float], None]  # lets only this share of the threads work from now on


class RemoteStages(NamedTuple):
    executor: RemoteExecutor
    row_bytes: int  # in a hand-off
    fingerprint: Callable[[], str]  # it changes if a stage with other numerics takes over
    entry_bytes: Callable[[], dict[Pool, list[int]]]  # a GPU's pages are not a CPU's size


@dataclass
class LoadedModel:
    name: str
    card: ModelCard
    fingerprint: str
    eos_tokens: frozenset[int]
    context: int
    config: SchedulerConfig
    pools: PoolSizes
    executor: Executor
    warm_up: WarmUp
    experts: Experts | None = None
    is_memory_short: Callable[[], bool] = lambda: False  # host memory, if KV pages are there
    encoder: TileEncoder | None = None  # for a model whose card has `vision`
    speculation: Speculation | None = None
    suppressed_tokens: frozenset[int] = frozenset()  # never sampled
    threads: Threads | None = None  # if any stage is on the CPU
    remote: RemoteStages | None = None
    # What an entry of each pool takes, by stage.
    entry_bytes: dict[Pool, list[int]] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)  # their digests, by name
    facts: ModelFacts | None = None
    footprint: Footprint = field(default_factory=lambda: Footprint(Counter(), Counter(), Counter()))
    free: Callable[[], None] = lambda: None  # ends its threads and frees its memory; it blocks
