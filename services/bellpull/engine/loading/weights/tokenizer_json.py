"""Parts of a tokenizer.json, for the vocabularies that come in another format."""

from typing import Any

# A byte-level vocabulary moves the bytes that do not print to the characters from 256 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SHIFTED = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def byte_piece(token: bytes) -> str:
    return token.decode("latin-1").translate(_SHIFTED)


def added_token(index: int, text: str, is_special: bool, rstrip: bool = False) -> dict[str, Any]:
    """With `rstrip`, it takes in the white space after it."""
    plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return {"id": index, "content": text, "special": is_special, "rstrip": rstrip, **plain}


def wrapping(
    ids: dict[str, int], start: list[str], end: list[str], between: list[str] | None = None
) -> dict[str, Any]:
    """A post-processor that puts these tokens around a text, and `between` two texts."""

    def tokens(names: list[str], segment: int) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": name, "type_id": segment}} for name in names]

    first = [*tokens(start, 0), {"Sequence": {"id": "A", "type_id": 0}}]
    second = [{"Sequence": {"id": "B", "type_id": 1}}, *tokens(end, 1)]
    named = {*start, *end, *(between or ())}
    return {
        "type": "TemplateProcessing",
        "single": first + tokens(end, 0),
        "pair": first + tokens(between or [], 0) + second,
        "special_tokens": {n: {"id": n, "ids": [ids[n]], "tokens": [n]} for n in sorted(named)},
    }


def merges_in_order(pieces: list[str]) -> list[tuple[str, str]]:
    """For a tokenizer that joins the two neighbours that make the first piece, however split."""
    known = set(pieces)
    return [
        (left, right)
        for piece in pieces
        for at in range(len(piece) - 1, 0, -1)
        if (left := piece[:at]) in known and (right := piece[at:]) in known
    ]
