"""What steps are made of: activations, weights, and the shapes of layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Tensor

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


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class SigmoidRouting(NamedTuple):
    bias: Vector
    groups: int
    groups_used: int


class MoE(NamedTuple):
    """A mixture of experts, of which each row takes the `used` that its router ranks first."""

    mlps: list[Mlp]  # one for each expert
    used: int
    renormalise: bool = True
    scales: Vector | None = None
    gating: _core.Gating = SILU
    sigmoid: SigmoidRouting | None = None


class Rope(NamedTuple):
    frequencies: list[float]
    scale: float = 1.0
    axes: tuple[int, ...] = ()  # of multimodal RoPE, by frequency: time, height or width
    # LongRoPE's frequencies for a context of up to `short_context`.
    short_frequencies: tuple[float, ...] = ()
    short_context: int = 0


class Index(NamedTuple):
    """The sizes of an Indexer."""

    heads: int = 0
    size: int = 0
    group: int = 0  # so many positions share a key
    groups: int = 0  # that a row sees


class Heads(NamedTuple):
    """See KvShape and AttentionSpec in engine_core/model/spec.h."""

    queries: int
    keys: int
    size: int
    rope: Rope
    sliding_window: int = 0
    scale: float | None = None  # 1 / sqrt(size) unless it is given
    causal: bool = True
    sees_whole_grids: bool = False
    query_growth: tuple[float, int] = (0.0, 1)  # its factor and its period
    latent: int = 0
    indexer: Index = Index()

    def kv_shape(self) -> _core.KvShape:
        _, size, group, _ = self.indexer
        return _core.KvShape(self.keys, self.size, self.sliding_window, self.latent, size, group)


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


class Hashing(NamedTuple):
    multipliers: list[int]
    offsets: list[int]
    sizes: list[int]


class NGrams(NamedTuple):
    """See NGramSpec in engine_core/model/spec.h."""

    shards: list[Tensor]
    heads: int
    read_hashing: Callable[[], Hashing]
    end_token: int
