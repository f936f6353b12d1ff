"""The vision towers, and the text models that each goes with."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.vision import gemma4, qwen, siglip
from bellpull.engine.models.vision.tower import TokenLimits, VisionTower
from bellpull.errors import SetupError


class _Kind(NamedTuple):
    describe: Callable[[Checkpoint, TokenLimits], VisionTower]
    model_types: str  # of the folders that have it
    architectures: str  # of the GGUF files that it goes with


# By an mmproj file's `projector_type`.
_KINDS = {
    "qwen3vl_merger": _Kind(
        qwen.describe,
        "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4_exp",
        "qwen3vl qwen3vlmoe qwen35 qwen35moe qwen4exp",
    ),
    "gemma3": _Kind(siglip.describe_gemma3, "gemma3", "gemma3"),
    "gemma4v": _Kind(gemma4.describe, "gemma4", "gemma4"),
    "gemma4uv": _Kind(gemma4.describe_unified, "gemma4_unified", "gemma4"),
    "idefics3": _Kind(siglip.describe_smolvlm, "idefics3 smolvlm", "llama"),
}


def _kinds_for(model: Checkpoint) -> dict[str, _Kind]:
    return {
        name: kind
        for name, kind in _KINDS.items()
        if model.architecture
        in (kind.architectures if model.format == "gguf" else kind.model_types).split()
    }


def has_own_tower(model: Checkpoint) -> bool:
    """Whether it is a folder whose configuration describes one, of a kind that is known."""
    return model.format != "gguf" and bool(model.config.get("vision_config") and _kinds_for(model))


def _kind_of_mmproj(mmproj: Checkpoint, model: Checkpoint) -> _Kind:
    config, kinds = mmproj.config, _kinds_for(model)
    name = str(config.get("clip.vision.projector_type") or config.get("clip.projector_type"))
    if not kinds:
        raise SetupError(
            f"{model.path} has the architecture {model.architecture!r}, which takes no images "
            f"here, so {mmproj.path} does not go with it"
        )
    if name not in kinds:
        raise SetupError(
            f"{mmproj.path} has the projector {name!r}, but {model.path} needs "
            f"{' or '.join(map(repr, kinds))}; use the mmproj file that was published with it"
        )
    return kinds[name]


def describe_tower(
    source: Checkpoint, model: Checkpoint, graph: ModelGraph, limits: TokenLimits
) -> VisionTower:
    """`source` is an mmproj file, or the model's own folder."""
    kind = (
        next(iter(_kinds_for(model).values()))
        if source is model
        else _kind_of_mmproj(source, model)
    )
    tower = kind.describe(source, limits)
    if (given := tower.encoder.output.width) != graph.entry.input_width:
        raise SetupError(
            f"the image encoder in {source.path} makes rows of {given} numbers, but {model.path} "
            f"takes {graph.entry.input_width}; use the one of this very model and size"
        )
    heads = [cache.heads for cache in graph.program.caches]
    is_whole = any(own.sees_whole_grids for own in heads)
    has_grids = is_whole or any(own.rope.axes for own in heads)
    return replace(
        tower, vision=msgspec.structs.replace(tower.vision, has_grids=has_grids, is_whole=is_whole)
    )
