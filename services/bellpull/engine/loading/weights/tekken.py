"""Mistral's tekken.json, which lists byte strings by rank, in the terms of tokenizer.json."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from bellpull.engine.loading.weights.pre_tokenizers import PreTokenizer, byte_level
from bellpull.engine.loading.weights.text_files import read_json
from bellpull.engine.loading.weights.tokenizer_json import (
    added_token,
    byte_piece,
    merges_in_order,
    wrapping,
)
from bellpull.errors import SetupError

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Files up to version 7 may leave their special tokens out. These are the ones that they then have.
_USUAL_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_CHAT_VERSIONS = ("v3", "v7", "v11", "v13")  # those that tekken.jinja knows


class Tekken(NamedTuple):
    tokenizer: str  # in the format of tokenizer.json
    special_ids: dict[str, int]
    chat_template: str | None


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
    version: str


class _Token(msgspec.Struct):
    token_bytes: bytes


class _SpecialToken(msgspec.Struct):
    token_str: str


class _File(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None


def _special_tokens(file: _File) -> list[str]:
    named = [token.token_str for token in file.special_tokens or []] or _USUAL_SPECIAL_TOKENS
    unnamed = range(len(named), file.config.default_num_special_tokens)
    return [*named, *(f"<SPECIAL_{index}>" for index in unnamed)]


def _chat_template(version: str, special: list[str]) -> str | None:
    """Such a folder has no template, because Mistral's own library builds its prompts in Python."""
    if version not in _CHAT_VERSIONS:
        return None
    settings = f"{{%- set version, thinks = {version[1:]}, {'[THINK]' in special} %}}\n"
    return settings + Path(__file__).with_suffix(".jinja").read_text()


def read_tekken(path: Path) -> Tekken:
    file = read_json(path, _File)
    config, special = file.config, _special_tokens(file)
    # The file has more tokens than the model uses.
    used = file.vocab[: config.default_vocab_size - len(special)]
    pieces = [byte_piece(token.token_bytes) for token in used]
    ids = {token: index for index, token in enumerate([*special, *pieces])}
    bos = NAMED_TOKENS["bos_token"]
    if len(ids) != config.default_vocab_size or bos not in special:
        raise SetupError(f"{path} does not have the tokens that it states; download it again")
    merges = merges_in_order(pieces)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [added_token(ids[token], token, is_special=True) for token in special],
        "pre_tokenizer": PreTokenizer((config.pattern,)).as_json(),
        "post_processor": wrapping(ids, [bos], []),
        "decoder": byte_level(True),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True},
    }
    return Tekken(
        msgspec.json.encode(tokenizer).decode(),
        {token: ids[token] for token in special},
        _chat_template(config.version, special),
    )
