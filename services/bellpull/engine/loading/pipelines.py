"""Starts the core's pipelines, whose stages load their weights on their own threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bellpull import _core
from bellpull.engine.executor.base import WarmUp
from bellpull.engine.executor.local import SPLIT_WARM_UP_ROWS, WARM_UP_ROWS, LocalExecutor
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import Remote
from bellpull.engine.loading.stages import StageLayout
from bellpull.engine.models.graph import ModelGraph

Progress = Callable[[float], None]  # the share that is loaded; it may raise, to give up


class PipelineLoader:
    def __init__(
        self,
        cache_type: str,
        share: _core.ThreadShare | None = None,
        context: int = 0,  # the one that was asked for, which picks LongRoPE's factors
        drafts: bool = True,  # whether a model's own draft layer is loaded
    ) -> None:
        self._context, self._drafts = context, drafts
        self.share = share or _core.ThreadShare()
        self.loading = _core.Loading()
        self._cache_type = _core.CacheType[cache_type.upper()]
        self._pipelines: list[_core.Pipeline] = []
        self._elements = 0

    def start(
        self,
        weights: Weights,
        stages: list[StageLayout],
        pools: PoolSizes,
        expert_slots: list[int] | None = None,  # by stage
    ) -> _core.Pipeline:
        spec = weights.model.for_core(weights.source, self._context, self._drafts)
        sizes = _core.Pools(pools.pages, pools.sliding_pages, pools.states, self._cache_type)
        specs, make = [], _core.StageSpec.model
        for s, slots in zip(stages, expert_slots or [0] * len(stages), strict=True):
            assert not isinstance(s.device, Remote)
            backend = s.device.backend(s.threads, self.share)
            specs.append(make(backend, spec, s.first, s.end, sizes, slots, s.cpus, self.loading))
        first, end = stages[0].first, stages[-1].end
        self._pipelines.append(_core.Pipeline(specs, hands_off=end < len(weights.model.layers)))
        self._elements += sum(m.tensor.elements for m in weights.matrices_of(first, end))
        return self._pipelines[-1]

    def wait(self, progress: Progress) -> None:
        for pipeline in self._pipelines:
            while not pipeline.wait_ready(0.1):
                progress(min(1.0, self.loading.weights / self._elements))

    def close(self) -> None:
        self.loading.cancel()
        for pipeline in self._pipelines:
            pipeline.close()

    @contextmanager
    def given_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def warmed_up(
    pipeline: _core.Pipeline, model: ModelGraph, stages: list[StageLayout]
) -> tuple[LocalExecutor, WarmUp]:
    executor = LocalExecutor(pipeline, has_gpu=any(stage.device.is_gpu for stage in stages))
    is_first, is_last = stages[0].first == 0, stages[-1].end == len(model.layers)
    carried = [] if is_first else model.carried_widths
    sizes = WARM_UP_ROWS if is_first and is_last else SPLIT_WARM_UP_ROWS
    return executor, executor.warm_up(model.vocabulary, carried, sizes)
