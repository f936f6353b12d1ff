"""Reads a Hugging Face model folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary, WeightsFile
from bellpull.engine.loading.weights.choice import no_weights, safetensors_weights
from bellpull.engine.loading.weights.safetensors import read_tensors
from bellpull.engine.loading.weights.sampling import folder_sampling
from bellpull.engine.loading.weights.text_files import parse_json, read_json, read_text
from bellpull.engine.loading.weights.tokenizer_config import read_tokenizer_config
from bellpull.engine.loading.weights.turn_ends import turn_ends
from bellpull.errors import SetupError

TOKENIZER_FILES = ("tokenizer.json", "tekken.json")  # the first that a folder has is read
INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _AddedToken(msgspec.Struct):
    content: str
    id: int


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class _EosIds(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EosIds | None" = None


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json", dict[str, Any])


def shards_of(folder: Path, files: list[str]) -> list[str]:
    """As in transformers, one whole file comes before an index, which may be from an older save."""
    shards = safetensors_weights(files)
    if INDEX in files and shards != ["model.safetensors"]:
        shards = sorted({*read_json(folder / INDEX, _Index).weight_map.values()})
    if not shards:
        raise no_weights(folder, files)
    return shards


def read_folder(folder: Path, remote: Mapping[Path, WeightsFile] | None = None) -> Checkpoint:
    """`remote` has the shards, if they are not downloaded yet."""
    if (adapter := folder / "adapter_config.json").exists():
        raise SetupError(
            f"{adapter} describes a LoRA adapter, which is not applied; merge it into the model "
            "with peft's merge_and_unload(), or move the adapter's files out of the folder"
        )
    if remote:
        config, shards = read_config(folder), list(remote.values())
    else:
        names = shards_of(folder, sorted(file.name for file in folder.iterdir()))
        config = read_config(folder)
        if missing := next((name for name in names if not (folder / name).is_file()), None):
            raise SetupError(f"{folder / missing} is missing; download all of the model's shards")
        shards = [WeightsFile(folder / name) for name in names]
    tensors = {name: tensor for shard in shards for name, tensor in read_tensors(shard).items()}
    return Checkpoint(folder, "safetensors", str(config.get("model_type")), config, tensors)


def _listed_ends(config: _EosIds | None) -> list[int]:
    if config is None:
        return []
    own = config.eos_token_id
    return ([own] if isinstance(own, int) else own or []) + _listed_ends(config.text_config)


def folder_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    folder = checkpoint.path
    tokenizer = read_text(folder / "tokenizer.json")
    added = parse_json(folder / "tokenizer.json", tokenizer, _AddedTokens).added_tokens
    templates, special = read_tokenizer_config(folder)
    eos = special.get("eos_token", "")
    ends = {token.id for token in added if token.content == eos}
    ends |= turn_ends({token.content: token.id for token in added})
    generation = read_json(folder / "generation_config.json", dict[str, Any], optional=True)
    for name, given in (("config.json", checkpoint.config), ("generation_config.json", generation)):
        try:
            ends.update(_listed_ends(msgspec.convert(given, _EosIds)))
        except msgspec.ValidationError as error:
            raise SetupError(f"{folder / name} is not valid: {error}; mend it") from None
    return Vocabulary(
        tokenizer=tokenizer,
        chat_template=templates.get("default"),
        bos_token=special.get("bos_token", ""),
        eos_token=eos,
        eos_tokens=frozenset(ends),
        sampling=folder_sampling(generation),
        tool_use_template=templates.get("tool_use"),
        special_tokens={**special},
    )
