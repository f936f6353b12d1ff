"""A model as data: blocks of steps on registers of activations (engine_core/model/spec.h).

Nothing is read from the model's files until a step is made for the core.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import PoolingSettings, Tensor
from bellpull.errors import SetupError
from bellpull_schemas.messages import Task

Floats = NDArray[np.float32]
Name = tuple[str, str]  # in safetensors and in GGUF
SILU = _core.Gating(_core.Activation.SILU)
GELU = _core.Gating(_core.Activation.GELU)
GELU_ERF = _core.Gating(_core.Activation.GELU_ERF)
TANH = _core.Gating(_core.Activation.SOFT_CAP, 1)
SIGMOID = _core.Gating(_core.Activation.SIGMOID)


class Value(NamedTuple):
    """Activations: `width` floats for each row of a window."""

    register: int
    width: int


class Vector(NamedTuple):
    """Small weights, such as a norm's, that the core holds as floats. They are read lazily."""

    read: Callable[[], Floats]

    def then(self, change: Callable[[Floats], Any]) -> "Vector":
        return Vector(lambda: np.ascontiguousarray(change(self.read()), np.float32).ravel())


def ones(size: int) -> Vector:
    return Vector(lambda: np.ones(size, np.float32))


def _listed(vector: Vector | None) -> list[float]:
    values: list[float] = vector.read().tolist() if vector else []
    return values


class Linear(NamedTuple):
    tensor: Tensor
    bias: Vector | None = None
    paired_rows: int = 0  # see TensorSource in engine_core/model/tensor.h
    is_precise: bool = False  # never quantised at load: it is small, and slight errors matter
    name: Name | None = None  # within its block, by which an adapter finds it


class Source(NamedTuple):
    """Gives the core's forms of a matrix, and of what adapters add to it."""

    tensor: Callable[[Linear], _core.TensorSource]
    adapters: Callable[[Linear], list[_core.LowRank]]


def _for_core(linear: Linear, source: Source) -> _core.Linear:
    bias = linear.bias.read() if linear.bias else None
    return _core.Linear(source.tensor(linear), bias, source.adapters(linear))


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class MoE(NamedTuple):
    """A mixture of experts, of which each row takes the `used` with the largest router logits."""

    mlps: list[Mlp]  # one for each expert
    used: int
    renormalise: bool = True
    scales: Vector | None = None
    gating: _core.Gating = SILU


class Rope(NamedTuple):
    frequencies: list[float]
    scale: float = 1.0


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    rope: Rope
    sliding_window: int = 0
    scale: float | None = None  # 1 / sqrt(size) unless it is given
    causal: bool = True


class Cache(NamedTuple):
    """The keys and values that a layer stores."""

    number: int
    layer: int
    heads: Heads


class GatedDeltaNet(NamedTuple):
    """The sizes of a Gated DeltaNet layer; see GatedDeltaNetSpec in engine_core/model/spec.h."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    cycles_keys: bool

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_bytes(self) -> int:
        matrices = self.value_heads * self.key_size * self.value_size
        return 4 * ((self.taps - 1) * self.channels + matrices)


@dataclass
class Program:
    """What a model's blocks share: the norms' epsilon, the registers and the KV caches."""

    epsilon: float
    carried: list[Value]  # from layer to layer; the first is the residual stream
    widths: list[int]
    caches: list[Cache] = field(default_factory=list)
    registers: dict[tuple[int, int], int] = field(default_factory=dict)

    @classmethod
    def carrying(cls, widths: Sequence[int], epsilon: float) -> "Program":
        return cls(epsilon, [Value(*pair) for pair in enumerate(widths)], list(widths))


class Block:
    """A layer, or what comes before or after the layers. Each method adds a step.

    A result is a new value, unless `add_to` names one that it is added to.
    """

    def __init__(self, program: Program, layer: int = -1) -> None:
        self.program = program
        self.layer = layer
        self.stream = program.carried[0]
        self.steps: list[Callable[[Source], Any]] = []
        self.tables: list[Linear] = []  # embedding tables; a window reads only a few rows
        self.matrices: list[Linear] = []
        self.experts: MoE | None = None
        self.cache: Cache | None = None
        self.delta_net: GatedDeltaNet | None = None
        self._made: Counter[int] = Counter()

    def new(self, width: int) -> Value:
        """Blocks run one at a time, so the nth value of a width has one register in all of them."""
        self._made[width] += 1
        widths = self.program.widths
        register = self.program.registers.setdefault((width, self._made[width]), len(widths))
        if register == len(widths):
            widths.append(width)
        return Value(register, width)

    def embed(
        self, table: Tensor, scale: float, out: Value, by: _core.EmbedBy = _core.EmbedBy.TOKEN
    ) -> Value:
        self.tables.append(linear := Linear(table, is_precise=by != _core.EmbedBy.TOKEN))
        self.steps.append(
            lambda source: _core.Embed(source.tensor(linear), scale, out.register, by)
        )
        return out

    def input_embeddings(self, out: Value) -> Value:
        self.steps.append(lambda _: _core.InputEmbeddings(out.register))
        return out

    def rms_norm(
        self, x: Value, weight: Vector, *, add_to: Value | None = None, in_place: bool = False
    ) -> Value:
        """With a `weight` that is narrower than `x`, each head is normalised on its own."""
        out = add_to or (x if in_place else self.new(x.width))
        return self._norm(x, weight, None, out, add_to is not None)

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, in_place: bool = False) -> Value:
        return self._norm(x, weight, bias, x if in_place else self.new(x.width), False)

    def _norm(self, x: Value, weight: Vector, bias: Vector | None, out: Value, add: bool) -> Value:
        rest = (self.program.epsilon, out.register, add)
        self.steps.append(lambda _: _core.Norm(x.register, _listed(weight), _listed(bias), *rest))
        return out

    def _matmul(self, x: Value, weights: Sequence[Linear], outs: list[Value], add: bool) -> None:
        self.matrices += weights
        registers = [out.register for out in outs]
        self.steps.append(
            lambda source: _core.Matmul(
                x.register, [_for_core(linear, source) for linear in weights], registers, add
            )
        )

    def matmul_each(self, x: Value, *weights: Linear) -> list[Value]:
        """Faster than one by one: the input is quantised once."""
        outs = [self.new(linear.tensor.shape[0]) for linear in weights]
        self._matmul(x, weights, outs, False)
        return outs

    def matmul(self, x: Value, weights: Linear, add_to: Value | None = None) -> Value:
        out = add_to or self.new(weights.tensor.shape[0])
        self._matmul(x, [weights], [out], add_to is not None)
        return out

    def mlp(
        self, x: Value, mlp: Mlp, gating: _core.Gating = SILU, add_to: Value | None = None
    ) -> Value:
        self.matrices += [mlp.gate, mlp.up]
        hidden = self.new(mlp.gate.tensor.shape[0])
        self.steps.append(
            lambda source: _core.GatedMatmul(
                x.register,
                _for_core(mlp.gate, source),
                _for_core(mlp.up, source),
                gating,
                hidden.register,
            )
        )
        return self.matmul(hidden, mlp.down, add_to)

    def moe(self, x: Value, logits: Value, moe: MoE, add_to: Value | None = None) -> Value:
        if not 0 < moe.used <= len(moe.mlps):
            raise SetupError(
                f"the model's configuration has each token use {moe.used} of its "
                f"{len(moe.mlps)} experts; download the model again"
            )
        self.experts = moe
        out = add_to or self.new(x.width)

        def make(source: Source) -> _core.MoE:
            experts = [[_for_core(part, source) for part in mlp] for mlp in moe.mlps]
            spec = _core.MoESpec(
                experts, moe.used, moe.renormalise, _listed(moe.scales), moe.gating
            )
            return _core.MoE(spec, x.register, logits.register, out.register, add_to is not None)

        self.steps.append(make)
        return out

    def activate(self, gate: Value, gating: _core.Gating, up: Value | None = None) -> Value:
        """activation(gate) * up. It overwrites `up`, or `gate` if there is no `up`."""
        out, factor = up or gate, up.register if up else _core.NO_REGISTER
        self.steps.append(lambda _: _core.Activate(gate.register, factor, gating, out.register))
        return out

    def slice(self, x: Value, first: int, size: int, period: int) -> Value:
        out = self.new(x.width // period * size)
        self.steps.append(lambda _: _core.Slice(x.register, first, size, period, out.register))
        return out

    def add(self, x: Value, to: Value) -> Value:
        self.steps.append(lambda _: _core.ScaleAdd(x.register, 1, 1, to.register))
        return to

    def scale(self, x: Value, factor: Vector) -> None:
        """Multiplies `x` in place by a `factor` that holds one number."""
        self.steps.append(lambda _: _core.ScaleAdd(x.register, _listed(factor)[0], 0, x.register))

    def merge_rows(self, x: Value, rows: int) -> Value:
        out = self.new(x.width * rows)
        self.steps.append(lambda _: _core.Reshape(x.register, out.register))
        return out

    def pool(self, x: Value, mode: str) -> Value:
        """A row for each text: its first (cls), its last, or their mean."""
        out, pooling = self.new(x.width), _core.Pooling[mode.upper()]
        self.steps.append(lambda _: _core.Pool(x.register, pooling, out.register))
        return out

    def attend(
        self,
        heads: Heads,
        queries: Value,
        *keys_and_values: Value,
        sinks: Vector | None = None,
        cache: Cache | None = None,
    ) -> Value:
        """With a `cache` and no keys and values, it reads those of an earlier layer."""
        if cache is None:
            cache = Cache(len(self.program.caches), self.layer, heads)
            self.program.caches.append(cache)
        self.cache, out = cache, self.new(queries.width)
        keys, values = [x.register for x in keys_and_values] or [_core.NO_REGISTER] * 2
        scale = heads.scale or heads.size**-0.5

        def make(_: Source) -> _core.Attend:
            spec = _core.AttentionSpec(
                heads.queries, scale, *heads.rope, _listed(sinks), heads.causal
            )
            return _core.Attend(spec, cache.number, queries.register, keys, values, out.register)

        self.steps.append(make)
        return out

    def gated_delta_net(
        self, shape: GatedDeltaNet, inputs: Sequence[Value], weights: tuple[Vector, Vector, Vector]
    ) -> Value:
        """`inputs` are the channels, a and b; `weights` the convolution, decay and decay bias."""
        self.delta_net, out = shape, self.new(shape.value_heads * shape.value_size)
        x, a, b = (value.register for value in inputs)

        def make(_: Source) -> _core.GatedDeltaNet:
            convolution, decay, bias = map(_listed, weights)
            spec = _core.GatedDeltaNetSpec(*shape, convolution, decay, bias)
            return _core.GatedDeltaNet(spec, x, a, b, out.register)

        self.steps.append(make)
        return out


@dataclass(frozen=True)
class VisionTower:
    """An encoder of square tiles. A row of its input is a patch, as [colour][y][x]."""

    encoder: "ModelGraph"
    tile_edge: int
    patch_edge: int
    merged_edge: int  # a square of this many patches becomes one token
    longest_edge: int
    token: int
    mean: list[float]
    deviation: list[float]

    @property
    def tile_tokens(self) -> int:
        return (self.tile_edge // self.patch_edge // self.merged_edge) ** 2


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
    vision: VisionTower | None = None
    pooling: PoolingSettings | None = None  # if its output is a vector for each text
    most_positions: int = 1 << 24  # past which it cannot run at all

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
        return any(layer.delta_net for layer in self.layers)

    @property
    def last_cut(self) -> int:
        """The last layer at which a stage may begin: a layer that reads another's keys and values
        must be in the same stage as that one."""
        layers = [] if self.is_encoder else self.layers
        sources = (b.cache.layer for b in layers if b.cache and b.cache.layer != b.layer)
        return min(sources, default=len(self.layers) - 1)

    def blocks(self, first: int, end: int) -> list[Block]:
        """The blocks of the stage that has layers [first, end)."""
        last = [self.exit] if end == len(self.layers) else []
        return [*([self.entry] if first == 0 else []), *self.layers[first:end], *last]
