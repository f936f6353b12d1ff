"""All that an engine needs of a model that is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.core_sharing import Threads
from bellpull.engine.executor.local import Runner, WarmUp
from bellpull.engine.images.queue import Encode
from bellpull.engine.loading.experts import Experts
from bellpull.engine.scheduler.speculation import Speculation
from bellpull_schemas.messages import ModelCard


@dataclass
class LoadedModel:
    name: str
    card: ModelCard
    fingerprint: str
    eos_tokens: frozenset[int]
    context: int
    kv_tokens: int
    config: SchedulerConfig
    runner: Runner
    warm_up: WarmUp
    experts: Experts | None = None
    is_memory_short: Callable[[], bool] = lambda: False
    sliding_window: int = 0
    sliding_pages: int = 0
    states: int = 0
    encode: Encode | None = None
    is_encoder_stuck: Callable[[], bool] | None = None
    speculation: Speculation | None = None
    threads: Threads | None = None
