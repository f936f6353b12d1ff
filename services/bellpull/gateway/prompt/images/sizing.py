"""The size to which an image is scaled. It rounds as transformers' image processors do."""

import math
from typing import NamedTuple

from bellpull_schemas.cards import Vision

COARSE_EDGE = 512  # pixels, with "detail": "low"

Size = tuple[int, int]  # the width and the height


class Layout(NamedTuple):
    """An image is scaled to a grid of equal tiles. Several are followed by one of all of it."""

    tile: Size  # in tokens
    grid: Size = (1, 1)  # in tiles
    first: Size | None = None  # in pixels, if it is scaled twice

    @property
    def tiles(self) -> int:
        return math.prod(self.grid) + (self.grid != (1, 1))

    @property
    def tokens(self) -> int:
        return self.tiles * math.prod(self.tile)


def _scaled(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def _tiles(size: Size, vision: Vision, edge: int | None, is_coarse: bool) -> Layout:
    """Idefics3 and SmolVLM."""
    side = math.isqrt(vision.most_tokens)
    tile_edge = side * vision.token_edge
    longest = max(min(vision.longest_edge, edge or vision.longest_edge), tile_edge)
    width, height = (s if s == longest else max(1, s + s % 2) for s in _scaled(size, longest))
    sides = _scaled((width, height), math.ceil(longest / tile_edge) * tile_edge)
    columns, rows = (1 if is_coarse else max(1, math.ceil(s / tile_edge)) for s in sides)
    return Layout((side, side), (columns, rows), (width, height))


def _bounded(size: Size, vision: Vision) -> list[int]:
    """Qwen."""
    edge, pixels = vision.token_edge, math.prod(size)
    sides = [round(side / edge) for side in size]
    if math.prod(sides) > vision.most_tokens:
        shrink = math.sqrt(pixels / (vision.most_tokens * edge**2))
        return [math.floor(side / shrink / edge) for side in size]
    if math.prod(sides) < vision.least_tokens:
        grow = math.sqrt(vision.least_tokens * edge**2 / pixels)
        return [math.ceil(side * grow / edge) for side in size]
    return sides


def _filled(size: Size, vision: Vision) -> list[int]:
    """Gemma 4."""
    grow = math.sqrt(vision.most_tokens * vision.token_edge**2 / math.prod(size))
    return [math.floor(grow * side / vision.token_edge) for side in size]


def layout_of(size: Size, vision: Vision, edge: int | None, is_coarse: bool) -> Layout:
    """`edge` bounds the longer side, in pixels. A rotation keeps the count of tokens."""
    if vision.sizing == "tiles":
        return _tiles(size, vision, edge, is_coarse)
    if vision.sizing == "square":
        side = math.isqrt(vision.most_tokens)
        return Layout((side, side))
    sides = (_bounded if vision.sizing == "bounded" else _filled)(size, vision)
    # A thin strip gets one token across, and must then lose some along its length.
    short = max(1, min(*sides, math.isqrt(vision.most_tokens)))
    long = max(1, min(max(sides), vision.most_tokens // short))
    if edges := [bound for bound in (edge, is_coarse and COARSE_EDGE) if bound]:
        longest = min(long, max(1, min(edges) // vision.token_edge))
        short, long = max(1, round(short * longest / long)), longest
    return Layout((long, short) if size[0] >= size[1] else (short, long))
