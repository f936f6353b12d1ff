"""A vision tower: the model that turns the patches of a tile into rows of the prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Floats
from bellpull_schemas.cards import Vision

COLOURS = 3
# The time of a tower's attention grows with the square of the tokens, and its memory with them.
DEFAULT_MOST_TOKENS = 1024

# Gives the position embeddings of a tile so many patches high and wide, as [y][x][column].
Positions = Callable[[int, int], Floats]


class TokenLimits(NamedTuple):
    """For one image, in place of the model's own."""

    least: int | None = None
    most: int | None = None

    def most_or(self, own: int) -> int:
        return self.most or max(min(own, DEFAULT_MOST_TOKENS), self.least or 1)


class Normalisation(NamedTuple):
    """By colour, for values from 0 to 1."""

    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class VisionTower:
    """A row of its encoder's input is a patch's position embedding, and then its pixels as
    [colour][y][x]. The patches that merge into one token are consecutive rows."""

    encoder: ModelGraph
    vision: Vision
    patch_edge: int
    normalisation: Normalisation
    read_positions: Callable[[], Positions]

    @property
    def merged_edge(self) -> int:
        """A square of this many patches becomes one token."""
        return self.vision.token_edge // self.patch_edge

    @property
    def special_tokens(self) -> list[str]:
        """That the text model's tokenizer must have."""
        v = self.vision
        return re.findall("<[^<>]+>", v.marker + v.opening + v.placeholder + v.closing)
