"""Finds whether a model embeds or reranks, and how: as sentence-transformers or GGUF says it."""

import re
from pathlib import Path
from typing import Any

import msgspec
from gguf.constants import PoolingType

from bellpull.engine.loading.settings import PoolingMode
from bellpull.engine.loading.weights.checkpoint import Checkpoint, PoolingSettings
from bellpull.engine.loading.weights.text_files import read_json
from bellpull.errors import SetupError

MODULES = "modules.json"
SETTINGS = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# What a download needs beside the usual files. A module's folder begins with its number.
POOLING_FILES = re.compile(rf"{MODULES}|{SETTINGS}|{MODEL_SETTINGS}|\d+_\w+/config\.json")

_MODES: dict[str, PoolingMode] = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "lasttoken": "last",
}
_GGUF_MODES: dict[object, PoolingMode] = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "last",
    PoolingType.RANK: "rank",
}


class _Module(msgspec.Struct):
    path: str
    type: str


class _Settings(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _ModelSettings(msgspec.Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _TokenizerSettings(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 for none


def _unsupported(where: Path, what: str) -> SetupError:
    return SetupError(f"{where} has {what}, which is not supported; choose another model")


def _module_folders(folder: Path) -> dict[str, Path]:
    """By the name of each module's class."""
    listed = read_json(folder / MODULES, list[_Module]) if (folder / MODULES).exists() else []
    found = {module.type.rpartition(".")[2]: folder / module.path for module in listed}
    if other := min(found.keys() - {"Transformer", "Pooling", "Normalize"}, default=None):
        raise _unsupported(folder / MODULES, f"a {other[:40]!r} module")
    return found


def _module_mode(path: Path) -> PoolingMode:
    config = read_json(path, dict[str, Any])
    flags = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if is_on is True]
    given = config.get("pooling_mode") or [flag for flag in flags if flag not in config]
    modes = given if isinstance(given, list) else [given]
    if config.get("include_prompt") is False:
        raise _unsupported(path, "pooling that leaves the prompt out")
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        raise _unsupported(path, f"the pooling {str(given)[:80]}")
    return _MODES[modes[0]]


def _has_sigmoid(checkpoint: Checkpoint, named: str | None) -> bool:
    """Three versions of sentence-transformers have each kept this in another place."""
    section = checkpoint.config.get("sentence_transformers")
    older = section.get("activation_fn") if isinstance(section, dict) else None
    oldest = checkpoint.config.get("sbert_ce_default_activation_function")
    name = str(named or older or oldest or "Sigmoid").rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise _unsupported(checkpoint.path, f"the activation {name[:40]!r} after its scores")
    return name == "Sigmoid"


def _of_folder(checkpoint: Checkpoint, mode: PoolingMode | None) -> PoolingSettings | None:
    folder, modules = checkpoint.path, _module_folders(checkpoint.path)
    if "ForSequenceClassification" in str(checkpoint.config.get("architectures")):
        mode = mode or "rank"
    if mode is None and "Pooling" in modules:
        mode = _module_mode(modules["Pooling"] / "config.json")
    if mode is None:
        return None
    settings = read_json(folder / SETTINGS, _Settings, optional=True)
    model = read_json(folder / MODEL_SETTINGS, _ModelSettings, optional=True)
    tokenizer = read_json(folder / "tokenizer_config.json", _TokenizerSettings, optional=True)
    longest, prompts = settings.max_seq_length or tokenizer.model_max_length, model.prompts or {}
    return PoolingSettings(
        mode,
        longest=int(longest) if longest and 0 < longest < 2**31 else None,
        normalises=mode != "rank" and ("Normalize" in modules or "Pooling" not in modules),
        has_sigmoid=mode == "rank" and _has_sigmoid(checkpoint, model.activation_fn),
        lowercases=settings.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
    )


def read_pooling(checkpoint: Checkpoint, mode: PoolingMode | None) -> PoolingSettings | None:
    """None for a model that says nothing of it. A given `mode` wins over the model's own."""
    if checkpoint.format != "gguf":
        return _of_folder(checkpoint, mode)
    if "cls.output.weight" in checkpoint.tensors:
        mode = mode or "rank"
    number = checkpoint.config.get(f"{checkpoint.architecture}.pooling_type")
    mode = mode or _GGUF_MODES.get(number if isinstance(number, int) else None)
    # GGUF does not say what follows the pooling. This is what llama-server does.
    return mode and PoolingSettings(mode, normalises=mode != "rank")
