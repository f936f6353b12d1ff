"""How byte-level vocabularies cut text into words. A GGUF file gives only a name for it."""

from typing import Any, NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, signs, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    """These also end a word where lower case turns to upper."""
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...] = ()  # each cuts what the one before has left
    then_gpt2: bool = False
    whole_words: bool = False  # a word that is a token is taken without merging
    composes: bool = False  # the text is first brought to NFC
    adds_bos: bool = False  # for a file that does not say

    def as_json(self) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False}
            for p in self.patterns
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, byte_level(self.then_gpt2)]}


def byte_level(use_regex: bool) -> dict[str, Any]:
    flags = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


_KINDS = {
    ("gpt-2", "phi-2", "granite-docling", "roberta-bpe"): PreTokenizer(then_gpt2=True),
    ("mpt", "olmo"): PreTokenizer(then_gpt2=True, composes=True),
    ("smollm", "refact", "starcoder", "minerva-7b"): PreTokenizer((_ONE_DIGIT,), then_gpt2=True),
    ("command-r",): PreTokenizer((_ONE_DIGIT,), then_gpt2=True, composes=True),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"): PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_words(_THREE_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_words(_ONE_DIGIT),), composes=True),
    ("qwen35",): PreTokenizer((_words(_ONE_DIGIT, r"\p{L}\p{M}"),), composes=True),
    ("tekken",): PreTokenizer((_cased_words(_ONE_DIGIT),), whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer(
        (_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True
    ),
    ("deepseek-coder",): PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _ONE_DIGIT)
    ),
}
PRE_TOKENIZERS = {name: pre for names, pre in _KINDS.items() for name in names}
