"""How several models in one process divide its memory."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple


class Room(NamedTuple):
    """What a model that is about to load must leave to the others."""

    reserved: Mapping[str, int] = {}  # bytes that look free and are not, by device
    sharers: int = 1  # it and the later models, which each get a part of the rest as KV pool


ALONE = Room()


class Footprint(NamedTuple):
    """A model's bytes in this process, by device."""

    weights: Counter[str]
    cache: Counter[str]
    scratch: Counter[str]  # on GPUs; it is allocated when a window first needs it

    def total(self) -> Counter[str]:
        return self.weights + self.cache
