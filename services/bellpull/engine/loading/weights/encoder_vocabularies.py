"""The vocabularies of encoders, in the terms of tokenizer.json."""

from base64 import b64encode
from typing import Any

_SPACE = "\u2581"


def word_piece(token: str) -> str:
    """GGUF marks the pieces that begin a word. WordPiece marks those that go on with one."""
    if token.startswith(_SPACE) and token != _SPACE:
        return token[1:]
    return token if len(token) > 2 and token[0] + token[-1] in ("[]", "<>") else f"##{token}"


def word_piece_parts(
    ids: dict[str, int], unknown: str, lowercases: bool, strips_accents: bool | None
) -> dict[str, Any]:
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": strips_accents}
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercases, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": unknown, **pieces},
    }


def _words_then(spaces: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}


def split_into_words(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Some files would make a token of a space that ends a text. SentencePiece, which these
    models were trained with, drops it, and so does transformers."""
    spaces = tokenizer.get("pre_tokenizer")
    if isinstance(spaces, dict) and spaces.get("type") == "Metaspace":
        return tokenizer | {"pre_tokenizer": _words_then(spaces)}
    return tokenizer


def unigram_parts(
    pieces: list[tuple[str, float]], unknown: int, character_map: bytes, adds_space: bool
) -> dict[str, Any]:
    scheme = "always" if adds_space else "never"
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme}
    mapping = {"type": "Precompiled", "precompiled_charsmap": b64encode(character_map).decode()}
    return {
        "normalizer": mapping if character_map else None,
        "pre_tokenizer": _words_then(spaces),
        "decoder": spaces,
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown},
    }
