"""Reads a LoRA adapter's headers, from a PEFT folder or a GGUF file."""

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bellpull.engine.loading.weights.checkpoint import Tensor, WeightsFile
from bellpull.engine.loading.weights.choice import model_name
from bellpull.engine.loading.weights.gguf import read_header
from bellpull.engine.loading.weights.safetensors import read_tensors
from bellpull.engine.loading.weights.text_files import read_json
from bellpull.errors import SetupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, an adapter is more than a sum of low-rank terms on the model as it is.
_OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config"),
    *("modules_to_save", "trainable_token_indices", "layer_replication", "target_parameters"),
    "lora_bias",
)
_CHANGES_THE_MODEL = ("pissa", "olora", "corda", "loftq", "lora_ga")
# peft saves these as they were, whenever the output head is adapted.
_COPIES = re.compile(r".*(\.base_layer|embed_tokens)\.weight")


class Term(NamedTuple):
    """What is added to a matrix: scale * B A."""

    a: Tensor
    b: Tensor
    scale: float


class LoraFile(NamedTuple):
    path: Path
    architecture: str | None  # of a GGUF file, and None for a folder
    terms: dict[str, Term]  # by the name of the model's matrix, without its ".weight"


class _Config(msgspec.Struct):
    peft_type: str
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str | None = True


def not_plain(path: Path, what: str) -> SetupError:
    return SetupError(
        f"{path} has {what}, which --lora cannot apply; merge the adapter into its model, "
        "and give that to -m"
    )


def _pairs(
    path: Path, tensors: dict[str, Tensor], suffixes: tuple[str, str]
) -> dict[str, tuple[Tensor, Tensor]]:
    stems = [name.removesuffix(suffixes[0]) for name in tensors if name.endswith(suffixes[0])]
    if other := min(tensors.keys() - {s + end for s in stems for end in suffixes}, default=None):
        raise not_plain(path, f"the tensor {other!r}")
    pairs = {}
    for stem in stems:
        a, b = (tensors.get(stem + suffix) for suffix in suffixes)
        if not (a and b and len(a.shape) == len(b.shape) == 2 and 0 < a.shape[0] == b.shape[1]):
            raise not_plain(path, f"no pair of matrices for {stem!r}")
        pairs[stem] = (a, b)
    if not pairs:
        raise SetupError(f"{path} has no tensors; save the adapter again")
    return pairs


def _alpha(path: Path, config: _Config, module: str) -> float:
    patterns = (config.alpha_pattern or {}).items()
    try:
        own = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", module))
        return next(own, config.lora_alpha)
    except re.error as error:
        raise SetupError(f"{path} has an unusable alpha_pattern: {error}; mend it") from None


def _read_folder(folder: Path) -> LoraFile:
    if not (folder / CONFIG).exists():
        raise SetupError(f"{folder} has no {CONFIG}; --lora takes a PEFT folder or a GGUF file")
    config, raw = read_json(folder / CONFIG, _Config), read_json(folder / CONFIG, dict[str, Any])
    if config.peft_type.upper() != "LORA":
        raise not_plain(folder / CONFIG, f"the type {config.peft_type[:40]!r}")
    if method := next(filter(raw.get, _OTHER_METHODS), None):
        raise not_plain(folder / CONFIG, f"`{method}`")
    if str(config.init_lora_weights).lower().startswith(_CHANGES_THE_MODEL):
        raise not_plain(folder / CONFIG, "an initialisation that changes the model's own weights")
    if not (folder / WEIGHTS).exists():
        raise SetupError(f"{folder} has no {WEIGHTS}; save the adapter as safetensors")
    tensors = read_tensors(WeightsFile(folder / WEIGHTS))
    if any("lm_head.lora_A" in name for name in tensors):
        tensors = {name: t for name, t in tensors.items() if not _COPIES.fullmatch(name)}
    terms = {}
    for stem, (a, b) in _pairs(folder, tensors, (".lora_A.weight", ".lora_B.weight")).items():
        module, rank = stem.removeprefix("base_model.model."), a.shape[0]
        divisor = math.sqrt(rank) if config.use_rslora else rank
        terms[module] = Term(a, b, _alpha(folder / CONFIG, config, module) / divisor)
    return LoraFile(folder, None, terms)


def _read_gguf(path: Path) -> LoraFile:
    file = WeightsFile(path)
    if file.read(0, 4) == b"GGUF":
        metadata, tensors = read_header(file)
    if file.read(0, 4) != b"GGUF" or metadata.get("adapter.type") != "lora":
        raise SetupError(f"{path} is not a LoRA adapter; --lora takes a PEFT folder or a GGUF file")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise not_plain(path, "invocation tokens")
    alpha = metadata.get("adapter.lora.alpha")
    terms = {
        stem: Term(a, b, alpha / a.shape[0] if isinstance(alpha, int | float) and alpha else 1.0)
        for stem, (a, b) in _pairs(path, tensors, (".weight.lora_a", ".weight.lora_b")).items()
    }
    return LoraFile(path, str(metadata.get("general.architecture")), terms)


def _path(given: str) -> Path:
    path = Path(given.strip()).expanduser()
    return path.parent if path.name in (CONFIG, WEIGHTS) else path


def adapter_name(given: str) -> str:
    """Its folder's or its file's, even if that is a link."""
    return model_name(os.path.abspath(_path(given)))  # noqa: PTH100


def read_lora(given: str) -> LoraFile:
    path = _path(given)
    if not given.strip() or not path.exists():
        raise SetupError(f"{given!r} does not exist; --lora takes a PEFT folder or a GGUF file")
    return _read_folder(path) if path.is_dir() else _read_gguf(path)
