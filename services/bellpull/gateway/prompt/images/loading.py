"""Gets a request's images and cuts them up, once there is memory for their tiles."""

from collections.abc import Callable
from functools import partial

from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.limits.offload import LARGE, SMALL, offload
from bellpull.gateway.prompt.images.decoding import stored_size
from bellpull.gateway.prompt.images.sizing import layout_of
from bellpull.gateway.prompt.images.sources import MAX_REMOTE_BYTES, ImageSource, bad_image, file_of
from bellpull.gateway.prompt.images.tiles import TiledImage, tiled
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas.cards import Vision

MAX_TILE_BYTES = 56 << 20
MAX_FILE_BYTES = 64 << 20  # of all of a request's images together
MAX_IMAGES = 256  # each has a cost of its own, however small it is


async def load(
    sources: list[ImageSource],
    vision: Vision,
    settings: GatewaySettings,
    budget: Budget,
    check_tokens: Callable[[int], None],  # it raises if so many cannot fit the prompt
) -> list[TiledImage]:
    token_bytes, edge, ctx = 3 * vision.token_edge**2, settings.image_edge, request_context()
    if len(sources) > MAX_IMAGES:
        raise bad_image(MAX_IMAGES + 1, f"is over a request's {MAX_IMAGES}; send fewer images")
    if any(source.is_remote for source in sources) and settings.allow_remote_images:
        # Their sizes are not known until they are here.
        most = MAX_TILE_BYTES + min(MAX_FILE_BYTES, len(sources) * MAX_REMOTE_BYTES)
        await ctx.charge("images", budget, most)
    files, tokens = [], 0
    for number, source in enumerate(sources, 1):
        files.append(data := await file_of(number, source, settings.allow_remote_images))
        size = await offload(SMALL + len(data), partial(stored_size, number, data))
        tokens += layout_of(size, vision, edge, source.is_coarse).tokens
        if tokens > (most_tokens := MAX_TILE_BYTES // token_bytes):
            advice = 'send fewer images, or some with "detail": "low"'
            problem = f"takes the request's images over {most_tokens:,} tokens; {advice}"
            raise bad_image(number, problem)
        if sum(map(len, files)) > MAX_FILE_BYTES:
            raise bad_image(number, f"takes the request's files over {MAX_FILE_BYTES >> 20} MiB")
    check_tokens(tokens)
    if "images" not in ctx.charges:
        await ctx.charge("images", budget, tokens * token_bytes)
    images = [
        await offload(LARGE, partial(tiled, number, data, vision, edge, source.is_coarse))
        for number, (data, source) in enumerate(zip(files, sources, strict=True), 1)
    ]
    ctx.charges["images"].try_resize(tokens * token_bytes)
    return images
