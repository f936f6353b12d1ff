"""Starts the core's pipelines, whose stages load their weights on their own threads."""

from collections.abc import Callable

from bellpull import _core
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.stages import StageLayout

Progress = Callable[[float], None]  # the share that is loaded; it may raise, to give up


class PipelineLoader:
    def __init__(self, cache_type: str) -> None:
        self.loading = _core.Loading()
        self._cache_type = _core.CacheType[cache_type.upper()]
        self._pipelines: list[_core.Pipeline] = []
        self._elements = 0

    def start(
        self,
        weights: Weights,
        stages: list[StageLayout],
        pools: PoolSizes,
        experts: Experts | None = None,
    ) -> _core.Pipeline:
        spec = weights.core_spec()
        sizes = _core.Pools(pools.pages, pools.sliding_pages, pools.states, self._cache_type)
        expert_slots = experts.stage_slots(experts.slots) if experts else [0] * len(stages)
        specs, make = [], _core.StageSpec.model
        for s, slots in zip(stages, expert_slots, strict=True):
            backend = s.device.backend(s.threads)
            specs.append(make(backend, spec, s.first, s.end, sizes, slots, s.cpus, self.loading))
        self._pipelines.append(_core.Pipeline(specs))
        self._elements += sum(linear.tensor.elements for linear in weights.matrices)
        return self._pipelines[-1]

    def wait(self, progress: Progress) -> None:
        for pipeline in self._pipelines:
            while not pipeline.wait_ready(0.1):
                progress(min(1.0, self.loading.weights / self._elements))

    def give_up(self) -> None:
        self.loading.cancel()
        for pipeline in self._pipelines:
            pipeline.close()
