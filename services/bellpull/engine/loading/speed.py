"""Times a sample of a model's layers on a device, so that a split can follow the stages' speeds."""

from itertools import accumulate

from bellpull.engine.executor.local import LocalExecutor
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import MIB
from bellpull.engine.loading.pipelines import PipelineLoader
from bellpull.engine.loading.stages import StageLayout

SAMPLE_BYTES = 192 * MIB  # more than a processor's caches hold
ROWS = 8  # a group's, when the default slots are full
WINDOWS = 12


def _sample(weights: Weights) -> tuple[int, int]:
    """The same layers on every machine, and if possible without the embedding and the head."""
    model = weights.model
    # Where a few dense layers come first, those with experts are the typical ones.
    typical = next((n for n, layer in enumerate(model.layers) if layer.experts), 0)
    first = min(max(1, typical), max(0, model.last_cut - 1))
    sizes = accumulate(weights.file_bytes(n, n + 1) for n in range(first, model.last_cut))
    return first, first + max(1, sum(size <= SAMPLE_BYTES for size in sizes))


def sample_s(weights: Weights, where: StageLayout) -> float:
    """The quickest of some windows, in processor time, so that other work does not count."""
    model, (first, end) = weights.model, _sample(weights)
    slots = 0
    if experts := next((layer.experts for layer in model.layers[first:end] if layer.experts), None):
        is_too_large = weights.file_bytes(first, end) > where.device.free_bytes() / 2
        slots = experts.used * is_too_large
    pages, loader = pages_for(ROWS), PipelineLoader("f16", drafts=False)
    pools = PoolSizes(pages, sliding_pages=pages, states=1)
    try:
        pipeline = loader.start(weights, [where._replace(first=first, end=end)], pools, [slots])
        loader.wait(lambda share: None)
        carried = model.carried_widths if first else []
        timed = LocalExecutor(pipeline).warm_up(model.vocabulary, carried, [ROWS] * WINDOWS)
    finally:
        loader.close()
    return max(1e-6, min(min(t.cpu, t.finished - t.received) for _, (t,) in timed))
