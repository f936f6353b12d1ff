"""Opens an image's file, within limits on its pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

from bellpull.gateway.prompt.images.sources import bad_image

MAX_PIXELS = 64_000_000
MAX_WEBP_PIXELS = 17_000_000  # its decoder holds four copies, and the GIL
LONGEST_SIDE = 65_535  # as in JPEG; each row has a cost of its own
MAX_GIF_HEADER_BYTES = 256 << 10  # Pillow reads it in Python, as little as a byte at a time
STRIP_PIXELS = 1 << 20

# Pillow refuses twice this. It must, since it makes room for a GIF's frame as it opens the file.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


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


def stored_size(number: int, data: bytes) -> tuple[int, int]:
    """From the file's header alone. A rotation tag may swap the two sides."""
    header = data[:MAX_GIF_HEADER_BYTES] if data.startswith(b"GIF") else data
    with _opened(number, header) as image:
        return image.size


def decoded(number: int, data: bytes) -> Image.Image:
    """Upright and in RGB."""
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
        image.load()
        return image
