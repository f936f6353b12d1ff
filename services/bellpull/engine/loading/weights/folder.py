"""Reads a Hugging Face model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary, WeightsFile
from bellpull.engine.loading.weights.choice import no_weights, safetensors_weights
from bellpull.engine.loading.weights.encoder_vocabularies import split_into_words
from bellpull.engine.loading.weights.infill import find_infill
from bellpull.engine.loading.weights.safetensors import read_tensors
from bellpull.engine.loading.weights.sampling import folder_sampling
from bellpull.engine.loading.weights.tekken import NAMED_TOKENS, read_tekken
from bellpull.engine.loading.weights.text_files import (
    convert_json,
    parse_json,
    read_json,
    read_text,
)
from bellpull.engine.loading.weights.tiktoken import read_tiktoken
from bellpull.engine.loading.weights.tokenizer_config import read_tokenizer_config
from bellpull.engine.loading.weights.turn_ends import turn_ends
from bellpull.errors import SetupError

TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tiktoken.model")  # the first found is read
INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _AddedToken(msgspec.Struct):
    content: str
    id: int


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class _TokenIds(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None
    text_config: "_TokenIds | None" = None

    def ends(self) -> list[int]:
        own = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id
        return (own or []) + (self.text_config.ends() if self.text_config else [])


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
            f"{adapter} describes a LoRA adapter, and -m takes a model; give the adapter to "
            "--lora, in a folder of its own"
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


def folder_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    folder = checkpoint.path
    templates, special = read_tokenizer_config(folder)
    template = templates.get("default")
    usual, tekken, tiktoken = (folder / name for name in TOKENIZER_FILES)
    if tekken.exists() and not usual.exists():
        tokenizer, added, mistrals_template = read_tekken(tekken)
        template, special = template or mistrals_template, NAMED_TOKENS | special
    elif tiktoken.exists() and not usual.exists():
        tokenizer, added = read_tiktoken(tiktoken)
    else:
        tokenizer = read_text(usual)
        parts = parse_json(usual, tokenizer, dict[str, Any])
        added = {t.content: t.id for t in convert_json(usual, parts, _AddedTokens).added_tokens}
        if checkpoint.config.get("model_type") in ("xlm-roberta", "camembert"):
            tokenizer = json.dumps(split_into_words(parts))
    generation = read_json(folder / "generation_config.json", dict[str, Any], optional=True)
    in_generation = convert_json(folder / "generation_config.json", generation, _TokenIds)
    in_config = convert_json(folder / "config.json", checkpoint.config, _TokenIds)
    eos = special.get("eos_token", "")
    ends = {*turn_ends(added), *in_config.ends(), *in_generation.ends()}
    return Vocabulary(
        tokenizer=tokenizer,
        chat_template=template,
        bos_token=special.get("bos_token", ""),
        eos_token=eos,
        eos_tokens=frozenset(ends | {added[eos]} if eos in added else ends),
        suppressed_tokens=frozenset(in_generation.suppress_tokens or ()),
        sampling=folder_sampling(generation),
        tool_use_template=templates.get("tool_use"),
        special_tokens={**special},
        infill=find_infill(added),
    )
