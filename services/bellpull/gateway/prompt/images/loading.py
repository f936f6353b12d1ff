"""Gets a request's images and cuts them up, once there is memory for their tiles."""

from functools import partial

import msgspec

from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.limits.offload import LARGE, SMALL, offload
from bellpull.gateway.prompt.images.sources import MAX_REMOTE_BYTES, ImageSource, bad_image, file_of
from bellpull.gateway.prompt.images.tiles import TiledImage, count_tiles, tiled
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas.cards import Vision

MAX_TILE_BYTES = 56 << 20
MAX_FILE_BYTES = 64 << 20  # of all of a request's images together


async def load(
    sources: list[ImageSource], vision: Vision, settings: GatewaySettings, budget: Budget
) -> list[TiledImage]:
    edge = min(vision.longest_edge, settings.image_edge or vision.longest_edge)
    vision = msgspec.structs.replace(vision, longest_edge=max(edge, vision.tile_edge))
    tile_bytes, ctx = 3 * vision.tile_edge**2, request_context()
    if any(source.is_remote for source in sources) and settings.allow_remote_images:
        # Their sizes are not known until they are here.
        most = MAX_TILE_BYTES + min(MAX_FILE_BYTES, len(sources) * MAX_REMOTE_BYTES)
        await ctx.charge("images", budget, most)
    files, tiles = [], 0
    for number, source in enumerate(sources, 1):
        files.append(data := await file_of(number, source, settings.allow_remote_images))
        counting = partial(count_tiles, number, data, vision, source.is_coarse)
        tiles += await offload(SMALL + len(data), counting)
        if tiles > (most_tiles := MAX_TILE_BYTES // tile_bytes):
            advice = 'send fewer images, or some with "detail": "low"'
            raise bad_image(number, f"takes the request over {most_tiles} tiles; {advice}")
        if sum(map(len, files)) > MAX_FILE_BYTES:
            raise bad_image(number, f"takes the request's files over {MAX_FILE_BYTES >> 20} MiB")
    if "images" not in ctx.charges:
        await ctx.charge("images", budget, tiles * tile_bytes)
    images = [
        await offload(LARGE, partial(tiled, number, data, vision, source.is_coarse))
        for number, (data, source) in enumerate(zip(files, sources, strict=True), 1)
    ]
    ctx.charges["images"].try_resize(tiles * tile_bytes)
    return images
