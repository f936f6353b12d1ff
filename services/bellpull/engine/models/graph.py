"""A whole model: its blocks, and what follows from them for loading and scheduling it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import PoolingSettings
from bellpull.engine.models.parts import Source, Value
from bellpull.engine.models.program import Block, Program
from bellpull_schemas.messages import Task


class DraftLayer(NamedTuple):
    """See DraftSpec in engine_core/model/spec.h."""

    entry: Block
    layer: Block
    exit: Block
    output: Value

    @property
    def blocks(self) -> list[Block]:
        return [self.entry, self.layer, self.exit]


@dataclass(frozen=True)
class ModelGraph:
    program: Program
    entry: Block
    layers: list[Block]
    exit: Block
    output: Value
    context: int
    is_encoder: bool = False  # a row sees all of its input, and no keys outlast their window
    settings: str = ""  # all that the arithmetic depends on beside the tensors
    pooling: PoolingSettings | None = None  # if its output is a vector for each text
    most_positions: int = 1 << 24  # past which it cannot run at all
    draft: DraftLayer | None = None
    draft_problem: str = ""  # why a draft layer in its files is left out
    whole_rows: int = 0  # the most that must share a window, because they are one image's
    window_bytes: int = 0  # of an image encoder's activations, for its largest tile

    @property
    def vocabulary(self) -> int:
        return self.entry.tables[0].tensor.shape[0] if self.pooling else self.output.width

    @property
    def task(self) -> Task:
        if self.pooling is None:
            return "generate"
        return "rerank" if self.pooling.mode == "rank" else "embed"

    @property
    def carried_widths(self) -> list[int]:
        """Of the registers that pass from one stage to the next."""
        return self.program.widths[: len(self.program.carried)]

    @property
    def sliding_window(self) -> int:
        return max((cache.heads.sliding_window for cache in self.program.caches), default=0)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def last_cut(self) -> int:
        """The last layer at which a stage may begin: a layer that reads another's keys and values
        must be in the same stage as that one."""
        layers = [] if self.is_encoder else self.layers
        sources = (b.cache.layer for b in layers if b.cache and b.cache.layer != b.layer)
        return min(sources, default=len(self.layers) - 1)

    @property
    def draft_layer_steps(self) -> float:
        """The weights that one draft reads, as a share of those that one token does; or 0."""

        def read(blocks: Sequence[Block]) -> int:
            dense = sum(m.tensor.size for b in blocks for m in b.matrices)
            moes = [b.experts for b in blocks if b.experts]
            return dense + sum(moe.used * m.tensor.size for moe in moes for m in moe.mlps[0])

        return read(self.draft.blocks) / read([*self.layers, self.exit]) if self.draft else 0.0

    def uses_short_rope(self, context: int) -> bool:
        """Whether LongRoPE takes its short factors, when this context is asked for."""
        return any(0 < context <= cache.heads.rope.short_context for cache in self.program.caches)

    def blocks(self, first: int, end: int) -> list[Block]:
        """The blocks of the stage that has layers [first, end)."""
        last = [self.exit, *(self.draft.blocks if self.draft else ())] * (end == len(self.layers))
        return [*([self.entry] if first == 0 else []), *self.layers[first:end], *last]

    def for_core(self, source: Source, context: int, drafts: bool) -> _core.ModelSpec:
        """`context` is as in ModelSpec. Without `drafts`, the draft layer is left out."""

        def steps(block: Block) -> list[Any]:
            return [make(source) for make in block.steps]

        program, draft = self.program, None
        if self.draft and drafts:
            entry, layer, exit_, output = self.draft
            draft = _core.DraftSpec(steps(entry), steps(layer), steps(exit_), output.register)
        return _core.ModelSpec(
            *(program.widths, len(program.carried), [c.heads.kv_shape() for c in program.caches]),
            *(steps(self.entry), [steps(layer) for layer in self.layers], steps(self.exit)),
            *(self.output.register, self.is_encoder or bool(self.pooling), self.is_encoder),
            *(draft, context),
        )
