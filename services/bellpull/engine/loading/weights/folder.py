"""Reads a Hugging Face model folder.

The safetensors package does not tell where a tensor lies, and the core reads the files itself, so
the header is parsed here.
"""

import json
import math
from pathlib import Path
from typing import Annotated, Any, TypeVar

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
from bellpull.engine.loading.weights.turn_ends import turn_ends
from bellpull.errors import SetupError

MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1}

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[Size, Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Token(msgspec.Struct):
    content: str


class _AddedToken(_Token):
    id: int


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _EosIds(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EosIds | None" = None


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise SetupError(f"{path} is missing; download the whole model folder")
    return path.read_bytes()


def _read_json(path: Path, kind: type[T], optional: bool = False) -> T:
    data = b"{}" if optional and not path.exists() else _read_bytes(path)
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        if data.lstrip()[:1] in (b"v", b"<", b""):
            raise explain_foreign_file(path, data[:256], "JSON") from None
        raise SetupError(f"{path} is not valid: {error}; mend it or download it again") from None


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
    config = _read_json(folder / "config.json", dict[str, Any])
    index = folder / "model.safetensors.index.json"
    if index.exists():
        shards = [
            folder / name for name in sorted({*_read_json(index, _Index).weight_map.values()})
        ]
    else:
        shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise SetupError(f"{folder} has no .safetensors file; PyTorch .bin files are not read")
    tensors = {name: tensor for shard in shards for name, tensor in _read_tensors(shard).items()}
    return Checkpoint(folder, "safetensors", str(config.get("model_type")), config, tensors)


def _text_of(token: str | _Token | None) -> str:
    return token.content if isinstance(token, _Token) else token or ""


def _chat_template(folder: Path, config: _TokenizerConfig) -> str | None:
    """In the order in which transformers prefers them."""
    if (separate := folder / "chat_template.jinja").exists():
        return separate.read_text("utf-8-sig", errors="replace")
    processor = _read_json(folder / "chat_template.json", _TokenizerConfig, optional=True)
    template = processor.chat_template or config.chat_template
    if isinstance(template, list):
        return next((entry.template for entry in template if entry.name == "default"), None)
    return template


def _listed_ends(config: _EosIds | None) -> list[int]:
    if config is None:
        return []
    own = config.eos_token_id
    return ([own] if isinstance(own, int) else own or []) + _listed_ends(config.text_config)


def folder_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    folder = checkpoint.path
    added = _read_json(folder / "tokenizer.json", _AddedTokens).added_tokens
    config = _read_json(folder / "tokenizer_config.json", _TokenizerConfig, optional=True)
    template = _chat_template(folder, config)
    eos = _text_of(config.eos_token)
    ends = {token.id for token in added if token.content == eos}
    ends |= turn_ends({token.content: token.id for token in added})
    generation = _read_json(folder / "generation_config.json", dict[str, Any], optional=True)
    for name, given in (("config.json", checkpoint.config), ("generation_config.json", generation)):
        try:
            ends.update(_listed_ends(msgspec.convert(given, _EosIds)))
        except msgspec.ValidationError as error:
            raise SetupError(f"{folder / name} is not valid: {error}; mend it") from None
    tokenizer = _read_bytes(folder / "tokenizer.json").decode("utf-8-sig", errors="replace")
    bos, sampling = _text_of(config.bos_token), folder_sampling(generation)
    return Vocabulary(tokenizer, template, bos, eos, frozenset(ends), sampling)
