"""Finds the image encoder that goes with a model: in its folder, or in an mmproj file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.checkpoint import Checkpoint, WeightsFile
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.loading.weights.gguf import read_header
from bellpull.engine.loading.weights.hub import Download
from bellpull.engine.models.vision import describe_tower, has_own_tower
from bellpull.engine.models.vision.tower import TokenLimits, VisionTower
from bellpull.errors import SetupError


@dataclass(frozen=True)
class TowerFiles:
    """An image encoder whose headers have been read."""

    checkpoint: Checkpoint
    tower: VisionTower
    weights: Weights

    @cached_property
    def digest(self) -> str:
        """A folder's tensors are left out, because the model's own digest has them."""
        is_apart = self.checkpoint.format == "gguf"
        tensors = digest_of(self.checkpoint.tensors.values()) if is_apart else ""
        return self.weights.digest(f"{tensors}{self.tower.normalisation}", frozenset())


def _read_mmproj(mmproj: Path | Download) -> Checkpoint:
    if isinstance(mmproj, Download):
        file = mmproj.weights[mmproj.path]
    else:
        with mmproj.open("rb") as opened:
            if opened.read(4) != b"GGUF":
                raise SetupError(f"{mmproj} is not a GGUF file, as an mmproj file must be")
        file = WeightsFile(mmproj)
    metadata, tensors = read_header(file)
    if metadata.get("general.architecture") != "clip":
        raise SetupError(
            f"{file.path} is not an image encoder; give --mmproj the file with mmproj in its name"
        )
    if not metadata.get("clip.has_vision_encoder"):
        raise SetupError(f"{file.path} encodes only sound, which is not supported")
    return Checkpoint(file.path, "gguf", "clip", metadata, tensors)


def _open(
    source: Checkpoint, model: Checkpoint, weights: Weights, settings: EngineSettings
) -> TowerFiles:
    if weights.model.pooling:
        raise SetupError("a model that embeds or reranks takes no images; leave --mmproj out")
    if names := weights.adapters.of_vision_tower:
        raise SetupError(
            f"the adapter {names[0]!r} changes the image encoder too, which is not supported; "
            "merge it into the model"
        )
    limits = TokenLimits(settings.image_min_tokens, settings.image_max_tokens)
    tower = describe_tower(source, model, weights.model, limits)
    is_float = tower.encoder.layers[0].matrices[0].tensor.can_be_quantised
    return TowerFiles(source, tower, Weights(tower.encoder, weights.quantize if is_float else None))


def open_tower(
    settings: EngineSettings, model: Checkpoint, weights: Weights, beside: Path | Download | None
) -> tuple[TowerFiles | None, str]:
    """`beside` is the mmproj file that came with the model. One that was not asked for by name is
    left out if it cannot be used, and the second result then says why."""
    if not settings.mmproj_auto:
        return None, ""
    if settings.mmproj:
        if not (path := Path(settings.mmproj).expanduser()).is_file():
            raise SetupError(f"--mmproj {path} is not a file; it takes a GGUF file on this machine")
        return _open(_read_mmproj(path), model, weights, settings), ""
    if weights.model.pooling or not (beside or has_own_tower(model)):
        return None, ""
    try:
        return _open(_read_mmproj(beside) if beside else model, model, weights, settings), ""
    except (SetupError, OSError) as error:
        return None, str(error)
