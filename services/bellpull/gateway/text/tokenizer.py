"""A model's tokenizer, which can take a special token's text as ordinary text."""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import tokenizers

from bellpull.gateway.text.chunks import CHUNK, encode_in_chunks
from bellpull.gateway.text.special_tokens import SpecialTokenFinder
from bellpull_schemas.cards import ModelCard

# Byte-level vocabularies write each byte as a printable character.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_SHIFTED)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _added_runs(probe: tokenizers.Encoding, texts: int) -> list[list[int]]:
    """The tokens that the library has put before each text, and after the last."""
    runs: list[list[int]] = [[] for _ in range(texts + 1)]
    if all(text is None for text in probe.sequence_ids):
        return runs  # the vocabulary has nothing for the probe
    done = 0
    for token, text in zip(probe.ids, probe.sequence_ids, strict=True):
        if text is None:
            runs[done].append(token)
        else:
            done = text + 1
    return runs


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
        self._is_word_piece = "WordPiece(" in decoder
        strips_space = "Strip(" in decoder or "Metaspace(" in decoder or self._is_word_piece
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
        self.start, *_, self.end = _added_runs(inner.encode("a"), 1)
        pair = inner.encode("a", "a")
        self.pair_wrapping = _added_runs(pair, 2)  # before, between and after two texts
        self.has_segments = 1 in pair.type_ids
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

    def _with_stand_ins(self, text: str) -> str:
        text = self._finder.replace(text, lambda m: self._stand_in(self._special_ids[m]))
        return self.unescape_special(text)

    def _real(self, ids: list[int]) -> list[int]:
        return [self._real_ids.get(token, token) for token in ids]

    def encode_each(self, texts: Sequence[str], enough: int) -> list[list[int]]:
        """With nothing put around them. A long text is read only until it has over `enough`."""
        short = [self._with_stand_ins(text) for text in texts if len(text) <= CHUNK]
        encoded = iter(self._inner.encode_batch_fast(short, add_special_tokens=False))

        def start_of(text: str) -> list[int]:
            tokens: list[int] = []
            for chunk in self.chunks(text, with_bos=False):
                if len(tokens := tokens + chunk) > enough:
                    break
            return tokens

        return [self._real(next(encoded).ids) if len(t) <= CHUNK else start_of(t) for t in texts]

    def chunks(self, text: str, with_bos: bool = True) -> Iterator[list[int]]:
        """A model that wants a BOS gets exactly one, whether or not the text has its own."""
        start = self.start if with_bos else []
        for ids in map(self._real, encode_in_chunks(self._inner, self._with_stand_ins(text))):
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
        if self._is_word_piece and piece:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        return piece.replace("▁", " ").encode()
