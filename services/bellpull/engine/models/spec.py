"""A model as data, and the tools with which a family fills it in."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from bellpull.engine.weights.checkpoint import Checkpoint, Tensor
from bellpull.errors import SetupError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope_frequencies: list[float]


class Projections(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


class Mlp(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor


class FeedForward(NamedTuple):
    """One MLP, or with a router the experts, of which each row uses `experts_used`."""

    mlps: list[Mlp]
    router: Tensor | None = None
    experts_used: int = 0


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Tensor
    mlp_norm: Tensor
    projections: Projections
    feed_forward: FeedForward

    @property
    def matrices(self) -> list[Tensor]:
        return [*self.projections, *(tensor for mlp in self.feed_forward.mlps for tensor in mlp)]


@dataclass(frozen=True)
class Model:
    context: int
    norm_epsilon: float
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Tensor | None  # None when it is the embedding
    rope_pairs_adjacent: bool  # whether the rows of queries and keys are in GGUF's order
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(
            4 * layer.attention.kv_heads * layer.attention.head_size for layer in self.layers
        )


def parse_config(checkpoint: Checkpoint, config: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(
            {k: v for k, v in config.items() if v is not None}, kind, strict=False
        )
    except msgspec.ValidationError as error:
        raise SetupError(f"{checkpoint.path} has an unusable configuration: {error}") from None


class TensorPicker:
    """Hands out a checkpoint's tensors, and notices any that the family leaves behind."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.path
        self._left = dict(checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int | None) -> Tensor:
        if (tensor := self._left.pop(name, None)) is None:
            raise SetupError(f"{self._path} lacks the tensor {name}; download the model again")
        if len(shape) != len(tensor.shape) or any(
            wanted not in (None, found) or found == 0
            for wanted, found in zip(shape, tensor.shape, strict=True)
        ):
            raise SetupError(
                f"{self._path}: {name} has the shape {tensor.shape}, but the configuration "
                f"needs {shape}; they belong to different models"
            )
        return tensor

    def finish(self, unneeded: tuple[str, ...]) -> None:
        """A bias or an expert that was skipped would give fluent nonsense."""
        if left := [name for name in self._left if not name.endswith(unneeded)]:
            raise SetupError(
                f"{self._path} has tensors that are not supported, such as {left[0]!r}; "
                "choose a plain model of its family"
            )
