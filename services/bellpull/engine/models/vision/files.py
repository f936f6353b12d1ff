"""A tower's settings and tensors, in a model's folder or in an mmproj file."""

import json
from copy import copy
from typing import Annotated, Any, TypeVar

import msgspec

from bellpull.engine.loading.weights.checkpoint import RUN_COLUMNS, Checkpoint
from bellpull.engine.models.parts import Name, Vector
from bellpull.engine.models.reader import CheckpointReader, Positive
from bellpull.engine.models.vision.tower import COLOURS, Normalisation

T = TypeVar("T")
# Under the names that a folder has for them.
GGUF_KEYS = {
    "hidden_size": "vision.embedding_length",
    "intermediate_size": "vision.feed_forward_length",
    "num_hidden_layers": "vision.block_count",
    "num_attention_heads": "vision.attention.head_count",
    "layer_norm_eps": "vision.attention.layer_norm_epsilon",
    "image_size": "vision.image_size",
    "patch_size": "vision.patch_size",
    "image_mean": "vision.image_mean",
    "image_std": "vision.image_std",
}
_FOR_EACH_COLOUR = msgspec.Meta(min_length=COLOURS, max_length=COLOURS)
Width = Annotated[int, msgspec.Meta(gt=0, le=1 << 16, multiple_of=RUN_COLUMNS)]
PatchEdge = Annotated[int, msgspec.Meta(gt=0, le=64)]
MergedEdge = Annotated[int, msgspec.Meta(gt=0, le=16)]


class Preprocessing(msgspec.Struct, kw_only=True):
    image_mean: Annotated[list[float], _FOR_EACH_COLOUR]
    image_std: Annotated[list[Positive], _FOR_EACH_COLOUR]
    do_normalize: bool = True
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None

    @property
    def normalisation(self) -> Normalisation:
        if self.do_normalize:
            return Normalisation(self.image_mean, self.image_std)
        return Normalisation([0.0] * COLOURS, [1.0] * COLOURS)

    def resample_or(self, usual: int) -> int:
        return usual if self.resample is None else self.resample


class TowerReader(CheckpointReader):
    def __init__(self, checkpoint: Checkpoint, gguf_keys: dict[str, str] | None = None) -> None:
        super().__init__(checkpoint, GGUF_KEYS | (gguf_keys or {}))
        self._prefix = ""

    def config(self, kind: type[T]) -> T:
        own = self.raw if self.is_gguf else self.section(self.raw, "vision_config")
        return self.parse(own, kind)

    def preprocessing(self, kind: type[T]) -> T:
        return self.parse(self.raw if self.is_gguf else self._preprocessor(), kind)

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return self.section({name: json.loads((self.path / name).read_bytes())}, name)
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise self.unusable(f"{name} is not JSON: {error}") from None

    def _preprocessor(self) -> dict[str, Any]:
        """Newer folders keep it with the processors of sound and video."""
        nested = self.section(self._json("processor_config.json"), "image_processor")
        if found := nested or self._json("preprocessor_config.json"):
            return found
        raise self.unusable("preprocessor_config.json is missing; download the whole model folder")

    def under(self, prefix: Name) -> "TowerReader":
        """A view of those of its tensors whose names go on with `prefix`."""
        view = copy(self)
        view._prefix += prefix[self.is_gguf]
        return view

    def part(self, in_folder: str, in_gguf: str, has: str) -> "TowerReader":
        """`in_folder` lists the prefixes that versions of transformers have given a part. The one
        that comes before the tensor `has` is taken."""
        prefixes = (root + own for own in in_folder.split() for root in ("model.", ""))
        views = [self.under((prefix, in_gguf)) for prefix in prefixes]
        return next((view for view in views if view.has((has, has), "")), views[0])


def weight_and_bias(own: CheckpointReader, name: Name, size: int) -> tuple[Vector, Vector]:
    return own.vector(name, size), own.vector(name, size, suffix=".bias")
