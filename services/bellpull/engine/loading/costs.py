"""The memory that some layers take: their weights, and their cache."""

from typing import NamedTuple

from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Heads
from bellpull.engine.models.program import Block
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import Pool


class StageBytes(NamedTuple):
    """A stage's weights, and its cache for one token or one recurrent state."""

    weights: int = 0
    token: int = 0
    sliding_token: int = 0
    state: int = 0

    def plus(self, other: "StageBytes") -> "StageBytes":
        return StageBytes(*map(sum, zip(self, other, strict=True)))

    def cache_bytes(self, pools: PoolSizes) -> int:
        tokens = self.token * pools.pages + self.sliding_token * pools.sliding_pages
        return tokens * PAGE_TOKENS + self.state * pools.states

    def entry_bytes(self, pool: Pool) -> int:
        return (self.token * PAGE_TOKENS, self.sliding_token * PAGE_TOKENS, self.state)[pool]


def _token_bytes(heads: Heads, cache_type: str, on_gpu: bool) -> int:
    if cache_type == "q8_0":
        head = heads.size + 2 * -(-heads.size // 32)
    else:
        head = 2 * heads.size + (0 if on_gpu else 2)  # the CPU holds integers, with a scale
    _, size, group, _ = heads.indexer
    index = 2 * size + 2 * size // group if size else 0  # its own key, and a share of its group's
    return (1 if heads.latent else 2) * heads.keys * head + index


def stage_bytes(weights: int, blocks: list[Block], cache_type: str, on_gpu: bool) -> StageBytes:
    own = [b.cache.heads for b in blocks if b.cache and b.cache.layer == b.layer]
    return StageBytes(
        weights,
        sum(_token_bytes(heads, cache_type, on_gpu) for heads in own if not heads.sliding_window),
        sum(_token_bytes(heads, cache_type, on_gpu) for heads in own if heads.sliding_window),
        sum(block.state_bytes for block in blocks),
    )


def row_activations(model: ModelGraph, has_adapters: bool) -> int:
    """Activations for each row of a window, not counting the logits, which few rows have."""
    widths = list(model.program.widths)
    widths.remove(model.output.width)
    count = sum(widths) + 2 * sum(model.carried_widths)  # hand-offs, and copies to select rows into
    if moe := next((layer.experts for layer in model.layers if layer.experts), None):
        count += moe.used * sum(moe.mlps[0][0].tensor.shape[-2:])
    # A convolution's results, and what adapters add to a gate and an up projection.
    return count + (model.is_recurrent + 2 * has_adapters) * max(widths, default=0)


def handoff_row_bytes(model: ModelGraph) -> int:
    return 4 * sum(model.carried_widths)
