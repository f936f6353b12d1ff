"""Cuts an image into tiles, and lays them out in the prompt, as Idefics3 and SmolVLM expect."""

import io
import math
from typing import NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from bellpull.gateway.images.sources import bad_image
from bellpull_schemas.messages import Vision

MOST_PIXELS = 64_000_000
_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"

Image.MAX_IMAGE_PIXELS = None  # ours is lower, and is checked before decoding


class Tiled(NamedTuple):
    rows: int  # 0 if the only tile is the whole image
    columns: int
    tiles: list[bytes]  # row by row, and then the whole image

    def text(self, tile: str) -> str:
        """What stands for it in the prompt."""
        rows = [
            "".join(f"{_BORDER}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(self.columns))
            for r in range(self.rows)
        ]
        grid = "\n".join([*rows, "", ""]) if rows else ""
        return f"{grid}{_BORDER}{_WHOLE}{tile}{_BORDER}"


def _upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def decoded(number: int, data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
        if image.width * image.height <= MOST_PIXELS:
            return _upright_rgb(image)
    except UnidentifiedImageError:
        raise bad_image(number, "is not a PNG, JPEG or WebP file; convert it to one") from None
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise bad_image(number, f"is damaged ({str(error)[:100]}); send it again") from None
    raise bad_image(
        number,
        f"has {image.width} x {image.height} pixels, and the limit is {MOST_PIXELS:,}; shrink it",
    )


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """The shorter side, rounded as the reference does it, since a tile may depend on that."""
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def tiled(image: Image.Image, vision: Vision, is_coarse: bool = False) -> Tiled:
    edge, longest = vision.tile_edge, vision.longest_edge

    def resized(width: int, height: int) -> Image.Image:
        return image.resize((width, height), Image.Resampling.LANCZOS)

    sides = _scaled(image.size, longest)
    image = resized(*(side if side == longest else max(1, side + side % 2) for side in sides))
    sides = _scaled(image.size, math.ceil(longest / edge) * edge)
    columns, rows = (max(1, math.ceil(side / edge)) for side in sides)
    if is_coarse or rows == columns == 1:
        return Tiled(0, 0, [resized(edge, edge).tobytes()])
    image = resized(columns * edge, rows * edge)
    corners = [(column * edge, row * edge) for row in range(rows) for column in range(columns)]
    squares = [image.crop((x, y, x + edge, y + edge)) for x, y in corners]
    return Tiled(rows, columns, [tile.tobytes() for tile in (*squares, resized(edge, edge))])
