"""Cuts an image into tiles, and lays them out in the prompt, as Idefics3 and SmolVLM expect."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from bellpull.gateway.prompt.images.sources import bad_image
from bellpull_schemas.cards import Vision

MAX_PIXELS = 64_000_000
MAX_WEBP_PIXELS = 17_000_000  # its decoder holds four copies, and the GIL
LONGEST_SIDE = 65_535  # as in JPEG; each row has a cost of its own
MAX_GIF_HEADER_BYTES = 256 << 10  # Pillow reads it in Python, as little as a byte at a time
STRIP_PIXELS = 1 << 20
_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"

# Pillow refuses twice this. It must, since it makes room for a GIF's frame as it opens the file.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class TiledImage(NamedTuple):
    rows: int  # 0 if the only tile is the whole image
    columns: int
    tiles: list[bytes]  # row by row, and then the whole image

    def text(self, tile: str) -> str:
        """The image's place in the prompt, with `tile` for each tile."""
        rows = [
            "".join(f"{_BORDER}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(self.columns))
            for r in range(self.rows)
        ]
        grid = "\n".join([*rows, "", ""]) if rows else ""
        return f"{grid}{_BORDER}{_WHOLE}{tile}{_BORDER}"


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


@contextmanager
def _opened(number: int, data: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF"))
        most = MAX_WEBP_PIXELS if image.format == "WEBP" else MAX_PIXELS
        if image.width * image.height <= most and max(image.size) <= LONGEST_SIDE:
            yield image
            return
    except UnidentifiedImageError:
        problem = "is not a PNG, JPEG, WebP or GIF file; convert it to one"
        if data.startswith(b"GIF"):
            problem = (
                f"has no frame in its first {MAX_GIF_HEADER_BYTES >> 10} KiB; save it as a PNG"
            )
        raise bad_image(number, problem) from None
    except Image.DecompressionBombError:
        raise bad_image(number, f"has over {MAX_PIXELS:,} pixels; shrink it") from None
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise bad_image(number, f"is damaged ({str(error)[:100]}); send it again") from None
    limit = f"the limit is {most:,}, and {LONGEST_SIDE:,} a side"
    raise bad_image(number, f"has {image.width} x {image.height} pixels, and {limit}; shrink it")


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Rounds the shorter side as transformers does, since the number of tiles depends on that."""
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def _first_size(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (s if s == longest else max(1, s + s % 2) for s in _scaled(size, longest))
    return width, height


def _grid(size: tuple[int, int], vision: Vision) -> tuple[int, int]:
    """Columns and rows, for an image that has been scaled to `_first_size`."""
    edge = vision.tile_edge
    sides = _scaled(size, math.ceil(vision.longest_edge / edge) * edge)
    columns, rows = (max(1, math.ceil(side / edge)) for side in sides)
    return columns, rows


def count_tiles(number: int, data: bytes, vision: Vision, is_coarse: bool) -> int:
    """From the file's header alone."""
    header = data[:MAX_GIF_HEADER_BYTES] if data.startswith(b"GIF") else data
    with _opened(number, header) as image:
        squares = math.prod(_grid(_first_size(image.size, vision.longest_edge), vision))
    return 1 if is_coarse or squares == 1 else squares + 1


def decoded(number: int, data: bytes, longest: int) -> Image.Image:
    """Upright, in RGB and scaled."""
    with _opened(number, data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode != "RGB" or image.has_transparency_data:
            # A strip at a time, or a large one would be in memory four times.
            rgb, rows = Image.new("RGB", image.size), STRIP_PIXELS // image.width
            for top in range(0, image.height, rows):
                strip = image.crop((0, top, image.width, min(top + rows, image.height)))
                rgb.paste(_rgb(strip), (0, top))
            image.close()
            image = rgb
        return image.resize(_first_size(image.size, longest), Image.Resampling.LANCZOS)


def tiled(number: int, data: bytes, vision: Vision, is_coarse: bool) -> TiledImage:
    image = decoded(number, data, vision.longest_edge)
    edge, (columns, rows) = vision.tile_edge, _grid(image.size, vision)

    def resized(width: int, height: int) -> Image.Image:
        return image.resize((width, height), Image.Resampling.LANCZOS)

    if is_coarse or rows == columns == 1:
        return TiledImage(0, 0, [resized(edge, edge).tobytes()])
    image = resized(columns * edge, rows * edge)
    corners = [(column * edge, row * edge) for row in range(rows) for column in range(columns)]
    squares = (image.crop((x, y, x + edge, y + edge)).tobytes() for x, y in corners)
    return TiledImage(rows, columns, [*squares, resized(edge, edge).tobytes()])
