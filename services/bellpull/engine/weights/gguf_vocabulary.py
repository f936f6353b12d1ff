"""Rebuilds tokenizer.json from the vocabulary in a GGUF file."""

from typing import Any

import msgspec
from gguf.constants import TokenType

from bellpull.engine.weights.checkpoint import Checkpoint, Vocabulary
from bellpull.errors import SetupError

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _byte_level(use_regex: bool) -> dict[str, Any]:
    flags = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_SINGLE_DIGITS = [{"type": "Digits", "individual_digits": True}, _byte_level(True)]
PRE_TOKENIZERS = {
    "refact": _SINGLE_DIGITS,
    "gpt-2": [_byte_level(True)],
    "smollm": _SINGLE_DIGITS,
    "llama-bpe": [_split(_LLAMA3_WORDS), _byte_level(False)],
}
# A file names one end-of-text token, but a chat model may end its turn with another.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")


class _Keys(msgspec.Struct):
    """The keys under `tokenizer.ggml.`"""

    tokens: list[str]
    token_type: list[int]
    merges: list[str]
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    add_bos_token: bool | None = None


def _adds_bos(bos: str, bos_id: int) -> dict[str, Any]:
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }


def _keys_of(checkpoint: Checkpoint) -> tuple[str, _Keys]:
    prefix, path = "tokenizer.ggml.", checkpoint.path
    found = {
        k.removeprefix(prefix): v for k, v in checkpoint.config.items() if k.startswith(prefix)
    }
    advice = "load the model from its safetensors folder or hub id instead"
    if (kind := found.get("model")) != "gpt2":
        kind = "SentencePiece" if kind == "llama" else kind
        raise SetupError(f"{path} has a {kind!r} tokenizer, which is not read from GGUF; {advice}")
    if (pre := str(found.get("pre"))) not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise SetupError(f"{path} has the unknown pre-tokenizer {pre!r} (known: {known}); {advice}")
    try:
        keys = msgspec.convert(found, _Keys)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} has a corrupt vocabulary: {error}; download it again") from None
    ids = (keys.bos_token_id, keys.eos_token_id, keys.eot_token_id, keys.eom_token_id)
    size = len(keys.tokens)
    if len(keys.token_type) != size or any(i is not None and not 0 <= i < size for i in ids):
        raise SetupError(f"{path} has a corrupt vocabulary: its sizes disagree; download it again")
    return pre, keys


def gguf_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    pre, keys = _keys_of(checkpoint)
    tokens = keys.tokens
    ids = {token: index for index, token in enumerate(tokens)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": tokens[index], "special": kind == TokenType.CONTROL, **plain}
            for index, kind in enumerate(keys.token_type)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[pre]},
        "decoder": _byte_level(True),
        "model": {
            "type": "BPE",
            "ignore_merges": pre == "llama-bpe",
            "vocab": ids,
            "merges": keys.merges,
        },
    }
    bos = "" if keys.bos_token_id is None else tokens[keys.bos_token_id]
    adds_bos = pre == "llama-bpe" if keys.add_bos_token is None else keys.add_bos_token
    if adds_bos and bos:
        tokenizer["post_processor"] = _adds_bos(bos, ids[bos])
    ends = (keys.eos_token_id, keys.eot_token_id, keys.eom_token_id, *map(ids.get, TURN_ENDS))
    template = checkpoint.config.get("tokenizer.chat_template")
    return Vocabulary(
        tokenizer=msgspec.json.encode(tokenizer).decode(),
        chat_template=template if isinstance(template, str) else None,
        bos_token=bos,
        eos_token="" if keys.eos_token_id is None else tokens[keys.eos_token_id],
        eos_tokens=frozenset(token for token in ends if token is not None),
    )
