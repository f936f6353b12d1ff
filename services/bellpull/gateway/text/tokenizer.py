"""A model's tokenizer, which can take a special token's text as ordinary text."""

import re
import secrets
from collections.abc import Iterable, Iterator
from functools import cache

import tokenizers

from bellpull.gateway.text.chunks import encode_in_chunks
from bellpull.gateway.text.special_tokens import SpecialTokenFinder
from bellpull_schemas.messages import ModelCard

# Byte-level vocabularies write each byte as a printable character.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_SHIFTED)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """The library parses either all special tokens in a text or none, and a chat needs some.

    So it is told to parse none, and each gets a stand-in that no user can guess. A special token
    is parsed by swapping it for its stand-in first.
    """

    def __init__(self, card: ModelCard) -> None:
        self._inner = inner = tokenizers.Tokenizer.from_str(card.tokenizer)
        inner.no_truncation()
        inner.no_padding()
        decoder = repr(inner.decoder)  # the library shows a sequence's steps in no other way
        self._is_byte_level = "ByteLevel(" in decoder
        self._has_byte_tokens = "ByteFallback(" in decoder
        # SentencePiece puts a space before a text's first word, and takes it off again.
        strips_space = "Strip(" in decoder or "Metaspace(" in decoder
        self.pads_first_word = strips_space and not self._is_byte_level
        self._size = inner.get_vocab_size()
        self._added = inner.get_added_tokens_decoder()
        self.added: dict[str, int] = {t.content: index for index, t in self._added.items()}
        specials = {index: token for index, token in self._added.items() if token.special}
        self.special_tokens = frozenset(specials)
        self._special_ids = {token.content: index for index, token in specials.items()}
        self._finder = SpecialTokenFinder(self._special_ids)
        self._secret = secrets.token_hex(8)
        self._escaped = re.compile(f"\ue002{self._secret}(\\d+)\ue001")
        # What the tokenizer puts around a text, found by encoding one.
        probe = inner.encode("a")
        start = probe.special_tokens_mask.index(0) if 0 in probe.special_tokens_mask else 0
        self._start: list[int] = probe.ids[:start]
        inner.encode_special_tokens = True
        inner.add_tokens(
            [
                tokenizers.AddedToken(
                    self._stand_in(index), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for index, t in specials.items()
            ]
        )
        self._real_ids = {inner.token_to_id(self._stand_in(index)): index for index in specials}
        self.bytes_of = cache(self._spell)

    def _stand_in(self, token: int, opening: str = "\ue000") -> str:
        return f"{opening}{self._secret}{token}\ue001"

    def escape_special(self, text: str) -> str:
        """Makes `encode` take this text's special tokens as ordinary text."""
        return self._finder.replace(text, lambda m: self._stand_in(self._special_ids[m], "\ue002"))

    def unescape_special(self, text: str) -> str:
        return self._escaped.sub(lambda m: self._added[int(m[1])].content, text)

    def whole_tokens(self, texts: Iterable[str]) -> dict[str, int]:
        """Those of the texts that were added to the vocabulary as one token."""
        return {text: self.added[text] for text in texts if text in self.added}

    def chunks(self, text: str, with_bos: bool = True) -> Iterator[list[int]]:
        """A model that wants a BOS gets exactly one, whether or not the text has its own."""
        text = self._finder.replace(text, lambda m: self._stand_in(self._special_ids[m]))
        start = self._start if with_bos else []
        for found in encode_in_chunks(self._inner, self.unescape_special(text)):
            ids = [self._real_ids.get(token, token) for token in found]
            yield ids if ids[: len(start)] == start else start + ids
            start = []

    def encode(self, text: str, with_bos: bool = True) -> list[int]:
        return [token for chunk in self.chunks(text, with_bos) for token in chunk]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        # A model's output may be padded beyond its tokenizer, where the stand-ins are.
        piece: str = (token < self._size and self._inner.id_to_token(token)) or ""
        if self._is_byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes([int(match[1], 16)])
        return piece.replace("▁", " ").encode()
