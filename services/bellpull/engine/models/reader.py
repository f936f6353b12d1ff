"""A checkpoint's configuration and tensors, under the names of either format."""

from copy import copy
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec

from bellpull.engine.loading.weights.checkpoint import (
    FLOAT_TYPES,
    Checkpoint,
    Tensor,
    unsupported_type,
)
from bellpull.engine.loading.weights.packed import PackedTensor
from bellpull.engine.loading.weights.packed_formats import tensors_of
from bellpull.engine.models.parts import Linear, Name, Vector
from bellpull.errors import SetupError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=1024)]
HeadSize = Annotated[int, msgspec.Meta(gt=0, le=1 << 16)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

# Where a folder keeps its text model, if it has other models too.
TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")
GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "rope_theta": "rope.freq_base",
    "is_causal": "attention.causal",
    "rotary_dim": "rope.dimension_count",
}
GGUF_ROPE_KEYS = {
    "type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


class CheckpointReader:
    """Remembers which tensors were taken, so that `finish` can refuse a model that has more."""

    def __init__(self, checkpoint: Checkpoint, gguf_keys: dict[str, str] | None = None) -> None:
        self.path = checkpoint.path
        self.pooling = checkpoint.pooling
        self.is_gguf = checkpoint.format == "gguf"
        self._taken: set[str] = set()
        self._factors: set[str] = set()  # the tensors that `take` added to their matrices
        self._tensors = tensors_of(checkpoint)
        self._prefix = ""
        self.raw: dict[str, Any]
        if self.is_gguf:

            def values(start: str, keys: dict[str, str]) -> dict[str, Any]:
                start = f"{checkpoint.architecture}.{start}"
                return {ours: checkpoint.config.get(start + key) for ours, key in keys.items()}

            self.raw = values("", GGUF_KEYS | (gguf_keys or {}))
            self.raw["rope_scaling"] = values("rope.scaling.", GGUF_ROPE_KEYS)
        else:
            self.raw = checkpoint.config | self.section(checkpoint.config, "text_config")
            self.raw.setdefault("num_experts", self.raw.get("num_local_experts"))
            prefixes = (*TEXT_PREFIXES, "")  # the last is of a model that was saved without a head
            found = (p for p in prefixes if f"{p}embed_tokens.weight" in self._tensors)
            self._prefix = next(found, TEXT_PREFIXES[-1])

    def parse(self, config: dict[str, Any], kind: type[T]) -> T:
        given = {key: value for key, value in config.items() if value is not None}
        try:
            return msgspec.convert(given, kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.unusable(str(error)) from None

    def section(self, config: dict[str, Any], key: str) -> dict[str, Any]:
        return self.parse({key: config.get(key)}, dict[str, dict[str, Any]]).get(key, {})

    def unusable(self, reason: str) -> SetupError:
        return SetupError(f"{self.path} has an unusable configuration: {reason}")

    def at(self, prefix: str) -> "CheckpointReader":
        """A view of the tensors whose names start with `prefix`."""
        view = copy(self)
        view._prefix = prefix
        return view

    def layer(self, number: int) -> "CheckpointReader":
        return self.at(f"{self._prefix}{'blk' if self.is_gguf else 'layers'}.{number}.")

    def _name(self, name: Name, suffix: str) -> str:
        return self._prefix + name[self.is_gguf] + suffix

    def has(self, name: Name, suffix: str = ".weight") -> bool:
        return self._name(name, suffix) in self._tensors

    def rank(self, name: Name) -> int:
        tensor = self._tensors.get(self._name(name, ".weight"))
        return len(tensor.shape) if tensor else 0

    def take(self, name: Name, *shape: int | None, suffix: str = ".weight") -> Tensor:
        full = self._name(name, suffix)
        if (tensor := self._tensors.get(full)) is None:
            raise SetupError(f"{self.path} lacks the tensor {full}; download the model again")
        is_readable = self.is_gguf or tensor.type in FLOAT_TYPES or isinstance(tensor, PackedTensor)
        if suffix == ".weight" and not is_readable:
            raise unsupported_type(tensor)  # packed weights would fail below for their shape
        if len(shape) != len(tensor.shape) or any(
            wanted not in (None, found) or found == 0
            for wanted, found in zip(shape, tensor.shape, strict=True)
        ):
            raise SetupError(
                f"{self.path}: {full} has the shape {tensor.shape}, but the configuration "
                f"needs {shape}; they belong to different models"
            )
        self._taken.add(full)
        return self._with_factors(tensor) if self.is_gguf and suffix == ".weight" else tensor

    def _with_factors(self, tensor: Tensor) -> Tensor:
        """NVFP4 has a factor for each matrix, which GGUF keeps in a tensor of its own."""
        stem = tensor.name.removesuffix(".weight")
        # This one is for rounding activations to four bits, which Bellpull does not do.
        self._taken.add(f"{stem}.input_scale")
        factors, matrices = self._tensors.get(f"{stem}.scale"), tensor.shape[:-2] or (1,)
        if factors is None or factors.name in self._taken:  # the family has its own use for it
            return tensor
        if (factors.type, factors.shape) != ("F32", matrices):
            raise SetupError(
                f"{self.path}: {factors.name} is not one F32 for each matrix of {tensor.name}; "
                "convert the model again"
            )
        self._factors.add(factors.name)
        return replace(tensor, factors=factors)

    def vector(self, name: Name, *shape: int, suffix: str = ".weight") -> Vector:
        return vector_of(self.take(name, *shape, suffix=suffix))

    def linear(self, name: Name, rows: int, columns: int) -> Linear:
        """With its bias, if there is one."""
        bias = self.vector(name, rows, suffix=".bias") if self.has(name, ".bias") else None
        return Linear(self.take(name, rows, columns), bias, name=name)

    def row(self, name: Name, columns: int) -> Linear:
        """A matrix of one row, which GGUF may hold as a vector. It is never quantised at load."""
        tensor = self.take(name, *[1] * (self.rank(name) - 1), columns)
        bias = self.vector(name, 1, suffix=".bias") if self.has(name, ".bias") else None
        return Linear(replace(tensor, shape=(1, columns)), bias, is_precise=True)

    def skip(self, start: Name = ("", "")) -> None:
        """Lets `finish` pass over the tensors whose names begin with `start`."""
        start_ = self._name(start, "")
        self._taken.update(name for name in self._tensors if name.startswith(start_))

    def finish(self) -> None:
        """Refuses tensors that were not taken, since leaving one out gives fluent nonsense."""
        own = (name for name in self._tensors if name.startswith(self._prefix))
        used = self._taken | self._factors
        for name in own:
            if name not in used and not name.endswith("rotary_emb.inv_freq"):
                raise SetupError(
                    f"{self.path} has tensors that are not supported, such as {name!r}; "
                    "choose a plain model of its family"
                )


def vector_of(tensor: Tensor) -> Vector:
    return Vector(lambda: tensor.floats().ravel())
