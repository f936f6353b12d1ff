"""SentencePiece vocabularies, in the terms of tokenizer.json."""

from typing import Any

from bellpull.engine.loading.weights.tokenizer_json import merges_in_order

_SPACE = "\u2581"


def merges_by_score(pieces: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best piece, however it is split."""
    order = list(pieces)  # where a converter knew no scores, the ids are the best guide
    if len({*pieces.values()}) > 1:
        # Among equal scores it joins the leftmost, so in a run of spaces the longest piece wins.
        order.sort(key=len, reverse=True)
        order.sort(key=pieces.__getitem__, reverse=True)
    return merges_in_order(order)


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def space_handling(adds_space: bool) -> dict[str, Any]:
    """The normalizer and the decoder."""
    normalizers = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
