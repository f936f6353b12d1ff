"""How byte-level vocabularies cut text into words. A GGUF file gives only a name for it."""

from typing import Any, NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_HAN = r"\p{Han}"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, signs, _SPACES])


def _by_case(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    """A word that also ends where lower case turns to upper."""
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased_words(digits: str, ending: str = "") -> str:
    return "|".join([_by_case(ending), digits, rf"{_SIGNS}[\r\n/]*", _SPACES])


def _kimi_words() -> str:
    """A run of Chinese characters is a word of its own."""
    cases = (f"[{case}&&[^{_HAN}]]" for case in (_UPPER, _LOWER))
    words = _by_case(f"{_CONTRACTION}?", *cases)
    return "|".join([f"{_HAN}+", words, _THREE_DIGITS, rf"{_SIGNS}[\r\n]*", _SPACES])


def _deepseek_words() -> str:
    after_sign = r"[!-/:-@\[-`{-~][A-Za-z]+"
    words = r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return "|".join([after_sign, words, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES])


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...] = ()  # each cuts what the one before has left
    then_gpt2: bool = False
    whole_words: bool = False  # a word that is a token is taken without merging
    composes: bool = False  # the text is first brought to NFC
    adds_bos: bool = False  # for a file that does not say
    merges_by_rank: bool = False  # as tiktoken: any two pieces merge that make the lowest id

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
    ("smaug-bpe", "glm4", "glm5"): PreTokenizer((_words(_THREE_DIGITS),), whole_words=True),
    ("dbrx",): PreTokenizer((_words(_THREE_DIGITS),)),
    ("deepseek-v3",): PreTokenizer(
        (_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _deepseek_words())
    ),
    ("kimi-k2",): PreTokenizer((_kimi_words(),), whole_words=True, merges_by_rank=True),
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
