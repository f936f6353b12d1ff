"""Parts of a tokenizer.json, for the vocabularies that come in another format."""

from typing import Any


def added_token(index: int, text: str, is_special: bool) -> dict[str, Any]:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": text, "special": is_special, **plain}


def adding_bos(bos: str, bos_id: int) -> dict[str, Any]:
    """A post-processor."""
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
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
