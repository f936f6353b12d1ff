"""Kimi's tiktoken.model, which lists byte strings by rank, in the terms of tokenizer.json."""

import base64
from pathlib import Path
from typing import Annotated

import msgspec

from bellpull.engine.loading.weights.pre_tokenizers import PRE_TOKENIZERS, byte_level
from bellpull.engine.loading.weights.text_files import read_json, read_text
from bellpull.engine.loading.weights.tokenizer_json import added_token, byte_piece, merges_in_order
from bellpull.errors import SetupError

MAX_ADDED = 1 << 16
_Id = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,9}$")]


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = True


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[_Id, _AddedToken] = {}


def _pieces(path: Path) -> list[str]:
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line]
        by_rank = {int(rank): base64.b64decode(text, validate=True) for text, rank in lines}
        return [byte_piece(by_rank[rank]) for rank in range(len(lines))]
    except (ValueError, KeyError):
        raise SetupError(f"{path} is not a list of ranked tokens; download it again") from None


def read_tiktoken(path: Path) -> tuple[str, dict[str, int]]:
    """The tokenizer, and the ids of its added tokens."""
    config = path.with_name("tokenizer_config.json")
    by_id = read_json(config, _Config, optional=True).added_tokens_decoder
    listed = {int(index): token for index, token in by_id.items()}
    added = {token.content: index for index, token in listed.items()}
    # How words are cut is said only in the model's Python code.
    if "<|im_middle|>" not in added:
        raise SetupError(
            f"{path} is not Kimi's, which is the only tiktoken.model that is supported; "
            "add a tokenizer.json, or use a GGUF file"
        )
    pieces = _pieces(path)
    if min(listed) < len(pieces) or max(listed) >= len(pieces) + MAX_ADDED:
        raise SetupError(
            f"{config} has tokens that do not follow {path.name}'s; download both again"
        )
    # The library numbers added tokens itself, so those between them need names too.
    after = range(len(pieces), max(listed) + 1)
    tokens = {n: listed.get(n, _AddedToken(f"<|reserved_token_{n}|>")) for n in after}
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = {"type": "BPE", "merges": merges_in_order(pieces), "ignore_merges": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [added_token(n, t.content, t.special) for n, t in tokens.items()],
        "pre_tokenizer": PRE_TOKENIZERS["kimi-k2"].as_json(),
        "decoder": byte_level(True),
        "model": model | {"vocab": ids | {token.content: n for n, token in tokens.items()}},
    }
    return msgspec.json.encode(tokenizer).decode(), added
