"""Images, against transformers' processors."""

import asyncio
import base64
import contextlib
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from msgspec import structs
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.body import validated
from bellpull.gateway.http.openai.routes import ChatCompletionBody
from bellpull.gateway.limits.budget import Budgets
from bellpull.gateway.limits.context import CURRENT, Client, RequestContext
from bellpull.gateway.prompt.chat import build_prompt
from bellpull.gateway.prompt.images import loading, sources
from bellpull.gateway.prompt.images.decoding import decoded, stored_size
from bellpull.gateway.prompt.images.sizing import layout_of
from bellpull.gateway.prompt.images.tiles import tiled
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas.cards import Vision
from testing.api import user
from tests.support.towers import file_of, noise, part

VISION = Vision("tiles", 64, 64, "<image>", "<image>", longest_edge=2048)
PLACEHOLDER = 49190
QWEN = Vision("bounded", 32, 1024, "", "", least_tokens=64)
GEMMA4 = Vision("filled", 48, 280, "", "")


@pytest.fixture(scope="module")
def smolvlm():
    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="module")
def model(smolvlm):
    card = make_card(folder_vocabulary(read_folder(smolvlm)), 49280)
    return ServedModel("vlm", ParsedCard(structs.replace(card, vision=VISION)), 8192, 8192)


async def prompt_for(model, content, **settings):
    chat = validated({"messages": user(content)}, ChatCompletionBody).conversation()
    return await build_prompt(
        model, chat, GatewaySettings(**settings), Budgets(128 << 20, 8).images
    )


def as_pixels(tiles, edge):
    squares = np.frombuffer(b"".join(tiles), np.uint8).reshape(-1, edge, edge, 3)
    return squares.transpose(0, 3, 1, 2) / 127.5 - 1


@pytest.mark.parametrize("size", [(64, 48), (33, 90), (1, 1), (700, 3), (257, 128), (50, 101)])
@pytest.mark.parametrize("longest", [32, 100, 128])
def test_tiles_have_the_references_pixels(size, longest, monkeypatch):
    monkeypatch.setattr("bellpull.gateway.prompt.images.decoding.STRIP_PIXELS", 700)
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": 32}}
    reference = Idefics3ImageProcessorPil(**sizes, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    expected = reference([noise(*size)], return_row_col_info=True)
    data, vision = (
        file_of(noise(*size).convert("RGBA")),
        Vision("tiles", 16, 4, "", "", longest_edge=longest),
    )
    layout, tiles = tiled(1, data, vision, None, is_coarse=False)
    assert layout == layout_of(stored_size(1, data), vision, None, False)
    assert layout.grid == (max(1, expected["cols"][0][0]), max(1, expected["rows"][0][0]))
    found = as_pixels([pixels for _, pixels in tiles], 32)
    np.testing.assert_allclose(found, expected["pixel_values"][0], atol=1e-6)


SIZES = np.exp(np.random.default_rng(0).uniform(0, 11, (3000, 2))).astype(int).tolist()


def test_any_size_gets_the_references_tokens():
    for width, height in SIZES:
        across, down = layout_of((width, height), GEMMA4, None, False).tile
        assert (48 * down, 48 * across) == get_aspect_ratio_preserving_size(
            height, width, 16, 2520, 3
        )
        if 1 / 200 < width / height < 200:  # it refuses the others
            across, down = layout_of((width, height), QWEN, None, False).tile
            assert (32 * down, 32 * across) == smart_resize(height, width, 32, 1 << 16, 1 << 20)


@pytest.mark.parametrize("vision", [QWEN, GEMMA4, structs.replace(QWEN, least_tokens=1024)])
def test_any_size_keeps_to_the_limits_whichever_way_up_it_is(vision):
    for width, height in SIZES:
        for edge, is_coarse, longest in (
            (None, False, 1 << 20),
            (300, True, 300),
            (999, True, 512),
        ):
            layout = layout_of((width, height), vision, edge, is_coarse)
            assert 1 <= layout.tokens <= vision.most_tokens
            assert max(layout.tile) * vision.token_edge <= longest
            assert layout.tokens == layout_of((height, width), vision, edge, is_coarse).tokens


def test_the_same_bytes_in_another_shape_are_another_tile():
    files = (file_of(Image.new("RGB", size)) for size in ((256, 512), (512, 256)))
    (one, pixels), (other, same) = (tiled(1, data, QWEN, None, False).tiles[0] for data in files)
    assert (pixels == same, one == other) == (True, False)


@pytest.mark.parametrize("detail", ["auto", "low"])
async def test_the_prompt_has_the_references_tokens(model, smolvlm, detail):
    images, texts = [noise(90, 30), noise(10, 70)], ["Compare", "with"]
    reference = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(smolvlm, do_image_splitting=detail == "auto"),
        AutoTokenizer.from_pretrained(smolvlm),
        image_seq_len=64,
        chat_template=model.card.template.source,
    )
    first, second = ({"type": "text", "text": text} for text in texts)
    theirs = user([first, {"type": "image"}, second, {"type": "image"}])
    text = reference.apply_chat_template(theirs, add_generation_prompt=True)
    expected = reference(text=text, images=images, return_tensors="np")
    a, b = (part(file_of(image), detail=detail) for image in images)
    tokens, tiles, by_digest, *_ = await prompt_for(model, [first, a, second, b])
    assert tokens == expected["input_ids"][0].tolist()
    held = [at for tile in tiles for at in range(tile.position, tile.position + 64)]
    assert held == [at for at, token in enumerate(tokens) if token == PLACEHOLDER]
    pixels = as_pixels([by_digest[tile.digest] for tile in tiles], 512)
    assert np.abs(pixels - expected["pixel_values"][0]).max() < 1e-6


async def test_the_word_for_an_image_is_only_text(model):
    prompt = await prompt_for(model, ["<image>", part(file_of(noise(9, 9)))], image_edge=512)
    assert (prompt.tokens.count(PLACEHOLDER), len(prompt.tiles)) == (64, 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_rotation_tag_is_followed(kind):
    lying, tags = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    lying.paste("red", (0, 0, 32, 32))
    tags[0x0112] = 6  # its left side is the top
    upright = np.asarray(decoded(1, file_of(lying, kind, exif=tags)))
    assert upright.shape == (64, 32, 3)
    assert (upright[4, 16].argmax(), upright[60, 16].argmax()) == (0, 2)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "PNG", {"transparency": 0}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("L", 100, "JPEG", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
    ],
)
def test_any_kind_of_colour_becomes_rgb_on_white(mode, colour, kind, options, expected):
    image = decoded(1, file_of(Image.new(mode, (8, 8), colour), kind, **options))
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=1)


async def test_base64_as_tools_write_it(model):
    data = file_of(noise(9, 10))
    forms = (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"="))
    parts = [part(data), *(part(f"data:image/jpg;base64,{form.decode()}") for form in forms)]
    parts += [part(form.decode()) for form in forms]
    tiles = (await prompt_for(model, parts, image_edge=512)).tiles
    assert (len(tiles), len({tile.digest for tile in tiles})) == (5, 1)


async def test_a_gif_is_its_first_frame(model):
    first = noise(40, 30).quantize()
    moving = file_of(first, "GIF", save_all=True, append_images=[Image.new("RGB", (40, 30))])
    parts = [part(moving), part(file_of(first.convert("RGB")))]
    gif, png = (await prompt_for(model, parts, image_edge=512)).tiles
    assert gif.digest == png.digest


GIF_HEAD = b"GIF89a\x01\0\x01\0\0\0\0"
# A frame of 65,535 pixels a side that is to be erased, for which Pillow would take 4 GB.
HUGE_FRAME = b"!\xf9\x04\x08\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\x02"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"plain text", "not a PNG, JPEG, WebP or GIF"),
        (file_of(noise(9, 9), "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (file_of(noise(99, 99))[:999], "damaged"),
        # Only its header is there, so it is refused before anything is decoded.
        (file_of(Image.new("1", (9000, 9000)))[:99], "9000 x 9000"),
        ("data:image/png;base64,a*b=", "base64"),
        ("photo.png", "data:image/png"),
        ("/home/somebody/pictures/of/the/holidays/photo.png", "data:image/png"),
        (GIF_HEAD + HUGE_FRAME, "over 64,000,000 pixels"),
        (GIF_HEAD + bytes(300_000) + HUGE_FRAME, "no frame in its first 256 KiB"),
    ],
    ids=range(9),
)
async def test_a_bad_image_is_a_400_that_says_which_and_why(model, source, cause):
    with pytest.raises(ApiError, match=f"image 2 .*{cause}") as caught:
        await prompt_for(model, [part(file_of(noise(9, 9))), part(source)], image_edge=512)
    assert caught.value.status == 400


async def test_too_many_tiles_are_refused(model):
    with pytest.raises(ApiError, match="image 5 takes the request's images over 4,778 tokens"):
        await prompt_for(model, [part(file_of(noise(9, 9)))] * 9)
    with pytest.raises(ApiError, match="image 257 is over a request's 256"):
        await prompt_for(model, [part("unread")] * 257)


async def test_images_that_cannot_fit_the_context_are_refused_from_their_headers(model):
    header = file_of(noise(99, 99))[:999]
    with pytest.raises(ApiError, match="exceeds the available context size"):
        await prompt_for(replace(model, context=1000, longest=1000), [part(header)])


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        moves = {"/moved": "/image", "/loop": "/loop"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/absent" else 200)
        self.send_header("location", moves.get(self.path, ""))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(file_of(noise(9, 9)))
            while self.path in ("/endless", "/slow"):
                self.wfile.write(b" " * (1 << 20 if self.path == "/endless" else 1))
                time.sleep(0.001)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def test_a_remote_image_is_fetched_only_if_that_is_allowed(model, site):
    with pytest.raises(ApiError, match="--allow-remote-images"):
        await prompt_for(model, [part(f"{site.url}/image")])
    assert site.paths == []
    parts = [part(f"{site.url}/moved"), part(file_of(noise(9, 9)))]
    remote, local = (await prompt_for(model, parts, allow_remote_images=True, image_edge=512)).tiles
    assert remote.digest == local.digest


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/absent", "404"), ("/loop", "302"), ("/endless", "20 MiB"), ("/slow", "took over")],
)
async def test_fetching_is_bounded(model, site, monkeypatch, path, cause):
    monkeypatch.setattr(sources, "REMOTE_WAIT_S", 0.3 if path == "/slow" else 300)
    with pytest.raises(ApiError, match=cause):
        await prompt_for(model, [part(site.url + path)], allow_remote_images=True)


async def test_images_wait_for_memory_before_they_are_decoded(model, monkeypatch):
    decodes, tile_bytes = [], 3 * 512**2
    monkeypatch.setattr(loading, "tiled", lambda *a: decodes.append(a) or tiled(*a))
    budget = Budgets(20 * tile_bytes, 8).images
    chat = validated(
        {"messages": user([part(file_of(noise(8, 8)))])}, ChatCompletionBody
    ).conversation()
    contexts = [RequestContext(Client(owner=owner)) for owner in "aab"]

    async def ask(ctx):
        CURRENT.set(ctx)
        return len((await build_prompt(model, chat, GatewaySettings(), budget)).tiles)

    assert await asyncio.create_task(ask(contexts[0])) == 17
    waiting, other = (asyncio.create_task(ask(ctx)) for ctx in contexts[1:])
    assert (await other, len(decodes), waiting.done()) == (17, 2, False)
    contexts[0].release("images")
    assert await waiting == 17


def test_a_webp_has_a_lower_limit():
    data = file_of(Image.new("RGB", (4200, 4200)), "WEBP", lossless=True, method=0)
    with pytest.raises(ApiError, match="17,000,000"):
        stored_size(1, data)
