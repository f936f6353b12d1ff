"""Finds a vocabulary's special tokens in a text, without holding the GIL for long."""

import os
import re
from collections.abc import Callable, Iterable
from itertools import groupby

SLICE = 1 << 18  # characters


def _trie(words: list[str]) -> str:
    """A pattern for the longest of some sorted words. A flat list would try each at every "<"."""
    shared = os.path.commonprefix(words)  # noqa: RUF071
    rests = [word[len(shared) :] for word in words]
    branches = [_trie(list(group)) for first, group in groupby(rests, lambda w: w[:1]) if first]
    options = f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else ""
    return re.escape(shared) + options


class SpecialTokenFinder:
    def __init__(self, texts: Iterable[str]) -> None:
        words = sorted(filter(None, texts))
        self._pattern = re.compile(_trie(words) if words else "(?!)")
        self._longest = max(map(len, words), default=0)

    def replace(self, text: str, change: Callable[[str], str]) -> str:
        slices, at = [], 0
        while at < len(text):
            parts, end = [], at + SLICE
            for match in self._pattern.finditer(text, at, end + self._longest):
                if match.start() >= end:
                    break
                parts += [text[at : match.start()], change(match[0])]
                at = match.end()
            slices.append("".join([*parts, text[at:end]]))
            at = max(at, end)
        return "".join(slices)
