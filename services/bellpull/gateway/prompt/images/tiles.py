"""Scales an image, cuts it into tiles, and lays those out in the prompt."""

import math
from hashlib import sha256
from typing import NamedTuple

from bellpull.gateway.prompt.images.decoding import decoded
from bellpull.gateway.prompt.images.sizing import Layout, layout_of
from bellpull_schemas.cards import Vision

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"


class TiledImage(NamedTuple):
    layout: Layout
    tiles: list[tuple[bytes, bytes]]  # the digest and the pixels of each

    def text(self, vision: Vision) -> str:
        """What takes the place of the image's marker in the prompt."""
        tile, (columns, rows) = vision.placeholder * math.prod(self.layout.tile), self.layout.grid
        if vision.sizing != "tiles":
            return vision.opening + tile + vision.closing
        lines = [
            "".join(f"{_BORDER}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns))
            for r in range(rows)
        ]
        grid = "\n".join([*lines, "", ""]) if len(self.tiles) > 1 else ""
        return f"{grid}{_BORDER}{_WHOLE}{tile}{_BORDER}"


def _digest(layout: Layout, pixels: bytes) -> bytes:
    """The same bytes in another shape are another tile."""
    digest = sha256(b"%d x %d:" % layout.tile)
    digest.update(pixels)
    return digest.digest()


def tiled(
    number: int, data: bytes, vision: Vision, edge: int | None, is_coarse: bool
) -> TiledImage:
    image = decoded(number, data)
    layout = layout_of(image.size, vision, edge, is_coarse)
    (width, height), (columns, rows) = (n * vision.token_edge for n in layout.tile), layout.grid
    if layout.first:
        image = image.resize(layout.first, vision.resample)
    tiles = []
    if layout.tiles > 1:
        image = image.resize((columns * width, rows * height), vision.resample)
        corners = [(c * width, r * height) for r in range(rows) for c in range(columns)]
        tiles = [image.crop((x, y, x + width, y + height)).tobytes() for x, y in corners]
    tiles.append(image.resize((width, height), vision.resample).tobytes())
    return TiledImage(layout, [(_digest(layout, pixels), pixels) for pixels in tiles])
