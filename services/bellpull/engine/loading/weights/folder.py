"""Reads a Hugging Face model folder.

The safetensors package does not tell where a tensor lies, and the core reads the files itself, so
the header is parsed here.
"""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bellpull.engine.loading.weights.checkpoint import (
    Checkpoint,
    Tensor,
    Vocabulary,
    WeightsFile,
    check_places,
    corrupt,
    cut_short,
    explain_foreign_file,
)
from bellpull.engine.loading.weights.sampling import folder_sampling
from bellpull.engine.loading.weights.text_files import parse_json, read_json, read_text
from bellpull.engine.loading.weights.tokenizer_config import read_tokenizer_config
from bellpull.engine.loading.weights.turn_ends import turn_ends
from bellpull.errors import SetupError

MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1}

Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[Size, Size]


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


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise SetupError(f"{path} is missing; download all of the model's shards")
    opened = WeightsFile(path)
    with opened.reader() as file:
        start = file.read(256)
        base = 8 + int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or base > MAX_HEADER_BYTES:
            raise explain_foreign_file(path, start, "safetensors")
        if base > opened.status.st_size:
            raise cut_short(path, base)
        file.seek(8)
        try:
            header = msgspec.json.decode(file.read(base - 8), type=dict[str, Any])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise corrupt(path, error) from None
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        width = _ELEMENT_BYTES.get(entry.dtype)
        if end < begin or (width and end - begin != width * math.prod(entry.shape)):
            raise corrupt(path, f"{name!r} has the wrong size")
        kind = entry.dtype if width else f"{entry.dtype!r} in safetensors"
        tensors[name] = Tensor(name, opened, base + begin, end - begin, kind, entry.shape)
    check_places(opened, tensors.values())
    return tensors


def read_folder(folder: Path) -> Checkpoint:
    if (adapter := folder / "adapter_config.json").exists():
        raise SetupError(
            f"{adapter} describes a LoRA adapter, which is not applied; merge it into the model "
            "with peft's merge_and_unload(), or move the adapter's files out of the folder"
        )
    config = read_json(folder / "config.json", dict[str, Any])
    index = folder / "model.safetensors.index.json"
    if index.exists():
        shards = [folder / name for name in sorted({*read_json(index, _Index).weight_map.values()})]
    else:
        shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise SetupError(f"{folder} has no .safetensors file; PyTorch .bin files are not read")
    tensors = {name: tensor for shard in shards for name, tensor in _read_tensors(shard).items()}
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
