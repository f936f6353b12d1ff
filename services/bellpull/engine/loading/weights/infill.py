"""Finds a code model's markers for filling in the middle, by their spelling in its vocabulary."""

from collections.abc import Mapping
from typing import Any

from bellpull_schemas.cards import Infill

# The prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_SUFFIX_FIRST = ("[PREFIX]", "[SUFFIX]")  # Codestral
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<|endoftext|>")


def find_infill(ids: Mapping[str, int]) -> Infill | None:
    def first(names: tuple[str, ...]) -> int | None:
        return next((ids[name] for name in names if name in ids), None)

    names = next((n for n in (*_MARKERS, _SUFFIX_FIRST) if all(name in ids for name in n)), None)
    if names is None:
        return None
    prefix, suffix, *middle = (ids[name] for name in names)
    ends = [ids[name] for name in (*names, *_REPOSITORY, *_FILE, *_ENDS) if name in ids]
    return Infill(prefix, suffix, next(iter(middle), None), first(_REPOSITORY), first(_FILE), ends)


def gguf_infill(metadata: dict[str, Any]) -> Infill | None:
    """A file may also name markers of any spelling, by their ids."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    tokens = tokens if isinstance(tokens, list) else []
    ids = {str(token): index for index, token in enumerate(tokens)}
    keys = (f"tokenizer.ggml.fim_{kind}_token_id" for kind in ("pre", "suf", "mid", "rep", "sep"))
    named = zip((*_MARKERS[0], _REPOSITORY[0], _FILE[0]), map(metadata.get, keys), strict=True)
    given = {name: i for name, i in named if type(i) is int and 0 <= i < len(tokens)}
    return find_infill(ids) or find_infill(ids | given)
