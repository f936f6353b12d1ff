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
from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.errors import SetupError

Floats = NDArray[np.float32]
SILU = _core.Gating(_core.Activation.SILU)
GELU = _core.Gating(_core.Activation.GELU)
SIGMOID = _core.Gating(_core.Activation.SIGMOID)


class Value(NamedTuple):
    register: int
    width: int


class Vector(NamedTuple):
    """Weights that the core holds as floats."""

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
    paired_rows: int = 0  # see TensorSource
    is_precise: bool = False  # never quantised at load: it is small, and slight errors matter


Source = Callable[[Linear], _core.TensorSource]


def _for_core(linear: Linear, source: Source) -> _core.Linear:
    return _core.Linear(source(linear), linear.bias.read() if linear.bias else None)


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class Mixture(NamedTuple):
    experts: list[Mlp]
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
    window: int = 0
    scale: float | None = None  # 1 / sqrt(size) unless it is given
    causal: bool = True


class Cache(NamedTuple):
    """The keys and values that a layer stores."""

    number: int
    layer: int
    heads: Heads


class Recurrence(NamedTuple):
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
    """What a model's blocks have in common."""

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
        self.tables: list[Linear] = []  # of which a window reads only its tokens' rows
        self.matrices: list[Linear] = []
        self.mixture: Mixture | None = None
        self.cache: Cache | None = None
        self.recurrence: Recurrence | None = None
        self._made: Counter[int] = Counter()

    def new(self, width: int) -> Value:
        """Every block's nth value of a width is in the same register."""
        self._made[width] += 1
        widths = self.program.widths
        register = self.program.registers.setdefault((width, self._made[width]), len(widths))
        if register == len(widths):
            widths.append(width)
        return Value(register, width)

    def embed(self, table: Tensor, scale: float, out: Value) -> Value:
        self.tables.append(linear := Linear(table))
        self.steps.append(lambda source: _core.Embed(source(linear), scale, out.register))
        return out

    def inject(self, out: Value) -> Value:
        self.steps.append(lambda _: _core.Inject(out.register))
        return out

    def norm(
        self,
        x: Value,
        weight: Vector,
        bias: Vector | None = None,
        *,
        add_to: Value | None = None,
        in_place: bool = False,
    ) -> Value:
        out = add_to or (x if in_place else self.new(x.width))
        rest = (self.program.epsilon, out.register, add_to is not None)
        self.steps.append(lambda _: _core.Norm(x.register, _listed(weight), _listed(bias), *rest))
        return out

    def _multiply(self, x: Value, weights: Sequence[Linear], outs: list[Value], add: bool) -> None:
        self.matrices += weights
        registers = [out.register for out in outs]
        self.steps.append(
            lambda source: _core.Multiply(
                x.register, [_for_core(linear, source) for linear in weights], registers, add
            )
        )

    def multiply_each(self, x: Value, *weights: Linear) -> list[Value]:
        """Faster than one by one: the input is quantised once."""
        outs = [self.new(linear.tensor.shape[0]) for linear in weights]
        self._multiply(x, weights, outs, False)
        return outs

    def multiply(self, x: Value, weights: Linear, add_to: Value | None = None) -> Value:
        out = add_to or self.new(weights.tensor.shape[0])
        self._multiply(x, [weights], [out], add_to is not None)
        return out

    def mlp(
        self, x: Value, mlp: Mlp, gating: _core.Gating = SILU, add_to: Value | None = None
    ) -> Value:
        self.matrices += [mlp.gate, mlp.up]
        hidden = self.new(mlp.gate.tensor.shape[0])
        self.steps.append(
            lambda source: _core.MultiplyGated(
                x.register,
                _for_core(mlp.gate, source),
                _for_core(mlp.up, source),
                gating,
                hidden.register,
            )
        )
        return self.multiply(hidden, mlp.down, add_to)

    def mix(self, x: Value, logits: Value, mixture: Mixture, add_to: Value | None = None) -> Value:
        if not 0 < mixture.used <= len(mixture.experts):
            raise SetupError(
                f"the model's configuration has each token use {mixture.used} of its "
                f"{len(mixture.experts)} experts; download the model again"
            )
        self.mixture = mixture
        out = add_to or self.new(x.width)

        def make(source: Source) -> _core.Mix:
            experts = [[_for_core(part, source) for part in mlp] for mlp in mixture.experts]
            spec = _core.MixtureSpec(
                experts, mixture.used, mixture.renormalise, _listed(mixture.scales), mixture.gating
            )
            return _core.Mix(spec, x.register, logits.register, out.register, add_to is not None)

        self.steps.append(make)
        return out

    def activate(self, gate: Value, gating: _core.Gating, up: Value | None = None) -> Value:
        """In place of `up`, or without one, of `gate`."""
        out, factor = up or gate, up.register if up else _core.NO_REGISTER
        self.steps.append(lambda _: _core.Activate(gate.register, factor, gating, out.register))
        return out

    def slice(self, x: Value, first: int, size: int, period: int) -> Value:
        out = self.new(x.width // period * size)
        self.steps.append(lambda _: _core.Slice(x.register, first, size, period, out.register))
        return out

    def add(self, x: Value, to: Value) -> Value:
        self.steps.append(lambda _: _core.Blend(x.register, 1, 1, to.register))
        return to

    def scale(self, x: Value, factor: Vector) -> None:
        """By a vector of one number."""
        self.steps.append(lambda _: _core.Blend(x.register, _listed(factor)[0], 0, x.register))

    def fold(self, x: Value, rows: int) -> Value:
        out = self.new(x.width * rows)
        self.steps.append(lambda _: _core.Fold(x.register, out.register))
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

    def recur(
        self, shape: Recurrence, inputs: Sequence[Value], weights: tuple[Vector, Vector, Vector]
    ) -> Value:
        """Of the channels, a and b; with the convolution, the decay and its bias."""
        self.recurrence, out = shape, self.new(shape.value_heads * shape.value_size)
        x, a, b = (value.register for value in inputs)

        def make(_: Source) -> _core.Recur:
            convolution, decay, bias = map(_listed, weights)
            spec = _core.RecurrentSpec(*shape, convolution, decay, bias)
            return _core.Recur(spec, x, a, b, out.register)

        self.steps.append(make)
        return out


@dataclass(frozen=True)
class Vision:
    """An encoder of square tiles. A row of its input is a patch, as [colour][y][x]."""

    encoder: "Model"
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
class Model:
    program: Program
    entry: Block
    layers: list[Block]
    exit: Block
    output: Value
    context: int
    is_encoder: bool = False
    settings: str = ""  # all that the arithmetic depends on beside the tensors
    vision: Vision | None = None

    @property
    def vocabulary(self) -> int:
        return self.output.width

    @property
    def sliding_window(self) -> int:
        return max((cache.heads.window for cache in self.program.caches), default=0)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.recurrence for layer in self.layers)

    @property
    def last_cut(self) -> int:
        """A layer must be in the same stage as the keys and values that it reads."""
        lenders = (b.cache.layer for b in self.layers if b.cache and b.cache.layer != b.layer)
        return min(lenders, default=len(self.layers) - 1)

    def blocks(self, first: int, end: int) -> list[Block]:
        """Those of the stage that has these layers."""
        last = [self.exit] if end == len(self.layers) else []
        return [*([self.entry] if first == 0 else []), *self.layers[first:end], *last]
