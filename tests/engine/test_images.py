"""Images on an engine, with the toy model and an encoder that finishes when it is told to."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.images import encoder as encoding
from bellpull.engine.images import queue as images
from bellpull.engine.images.encoder import VisionEncoder
from bellpull_schemas.cards import Vision
from bellpull_schemas.messages import Failure, Tile
from tests.support.caller import Caller
from tests.support.simulation import World, shared_card, simulate, simulated
from tests.support.toy import encode, encoder, solo, words

VISION = Vision("bounded", token_edge=1, most_tokens=20, marker="w50", placeholder="w50")
PLACEHOLDER = 50
ENCODING_S = 2.0


class Scene:
    def __init__(self, vision=VISION):
        self.encoded = []
        self.world = World()
        self.world.allocator()
        self.add_engine(vision)
        self.caller = Caller.within(self.world)
        loop = asyncio.get_running_loop()
        loop.run_in_executor = lambda _, *call: loop.create_task(self.slowly(*call))

    def add_engine(self, vision=VISION):
        card = structs.replace(shared_card(), vision=vision)
        self.world.engine(SchedulerConfig(4, 2, 2), card=card, encoder=encoder(self.encode))

    async def slowly(self, function, *arguments):
        await asyncio.sleep(ENCODING_S)
        return function(*arguments)

    def encode(self, pixels, height, width):
        self.encoded.append(pixels[0])
        if pixels[0] == 255:
            raise MemoryError("no room")
        return encode(pixels, height * width)

    def ask(self, greys, question=0, n=1, **options):
        prompt, seen, tiles = words(5), words(5), []
        for grey in greys:
            tiles.append(Tile(len(prompt), bytes([grey] * 3), 4, 5))
            prompt += [PLACEHOLDER] * VISION.most_tokens + [7]
            seen += [*encode(tiles[-1].digest, VISION.most_tokens)[:, 0].astype(int).tolist(), 7]
        tail = words(20, question)
        answers = self.caller.ask_for(n, prompt + tail, 9, images=tiles, ignore_eos=True, **options)
        return answers, [solo(seen + tail, 9, 0, choice) for choice in range(n)]

    async def check(self, *greys, **options):
        answers, expected = self.ask(greys, **options)
        assert [answer.tokens for answer in await asyncio.gather(*answers)] == expected
        return answers[0].record


@simulated
async def test_other_streams_go_on_while_an_image_is_encoded():
    scene = Scene()
    with_image = asyncio.create_task(scene.check(1, 2, n=3))
    await scene.caller.ask(words(600, 1), 20)
    assert scene.encoded == []
    await with_image
    assert scene.encoded == [1, 2]


@simulated
async def test_the_prefix_cache_tells_images_and_tenants_apart():
    scene = Scene()
    records = [
        await scene.check(1, 2),
        await scene.check(1, 3),
        await scene.check(1, 2, question=1),
        await scene.check(2, 1),
        await scene.check(1, 2, tenant="other"),
    ]
    assert [record.cached_tokens for record in records] == [0, 16, 32, 0, 0]
    assert scene.encoded == [1, 2, 3, 1, 2]


def test_the_cache_of_tiles_is_bounded_and_a_cached_prefix_needs_none(monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", 4 * 20 * 4)  # four tiles

    async def main():
        scene = Scene()
        await scene.check(*range(10))
        await scene.check(*range(10), question=1)
        assert scene.encoded == list(range(10))
        await scene.check(9, 0)
        assert scene.encoded[10:] == [0]

    simulate(main())


@simulated
async def test_cancelling_stops_the_encoding():
    scene = Scene()
    (answer,), _ = scene.ask(range(10))
    await asyncio.sleep(1.5 * ENCODING_S)
    scene.caller.cancel(answer)
    await asyncio.sleep(10 * ENCODING_S)
    assert scene.encoded == [0, 1]


@simulated
async def test_a_tile_that_fails_ends_only_its_own_sequences():
    scene = Scene()
    (answer,), _ = scene.ask([1, 255])
    await scene.check(2)
    assert answer.record.error == Failure("image_failed", "no room")


@pytest.mark.parametrize(
    ("vision", "tiles", "error"),
    [
        (None, [Tile(0, b"rgb", 4, 5)], "takes no images"),
        (VISION, [Tile(31, b"rgb", 4, 5)], "outside the prompt"),
        (VISION, [Tile(0, b"rgb", 4, 5), Tile(19, b"rgb", 4, 5)], "overlap"),
        (VISION, [Tile(0, b"rgb", 3, 7)], "over 20 tokens"),
        (VISION, [Tile(0, b"rgb", 0, 7)], "empty"),
    ],
)
def test_tiles_that_do_not_fit_are_refused(vision, tiles, error):
    async def main():
        return await Scene(vision).caller.ask(words(50), 1, images=tiles)

    assert error in simulate(main()).record.error.message


@simulated
async def test_the_allocator_finds_the_engine_that_holds_an_image():
    scene = Scene()
    scene.add_engine()
    await asyncio.sleep(0.3)
    asked = [scene.ask([grey, 9])[0][0] for grey in (1, 2)]
    engines = [(await answer).engines for answer in asked]
    assert engines[0] != engines[1]
    assert [(await scene.ask([grey, 9], 1)[0][0]).engines for grey in (1, 2)] == engines


@simulated
async def test_keys_take_turns_at_the_encoder():
    scene = Scene()
    scene.ask(range(10, 20), tenant="a")
    await asyncio.sleep(ENCODING_S / 2)
    await scene.check(1, 2, tenant="b")
    assert scene.encoded[:4] == [10, 1, 11, 2]


@simulated
async def test_pixels_that_were_lost_are_asked_for_again():
    scene, lost = Scene(), []
    send = scene.world.network.send

    def lose_one(sender, subject, data, headers):
        if b"TilePixels" in data and not lost:
            lost.append(data)
        else:
            send(sender, subject, data, headers)

    scene.world.network.send = lose_one
    await scene.check(1)
    assert lost


def test_the_encoder_waits_for_a_slow_prefill_and_no_tile_is_made_twice(monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    monkeypatch.setattr(f"{__name__}.ENCODING_S", 0)

    async def main():
        scene = Scene()
        await asyncio.gather(*(scene.check(n, n + 1, n + 2, tenant=f"{n}") for n in (1, 4, 7)))
        assert sorted(scene.encoded) == list(range(1, 10))

    simulate(main())


def test_a_gpu_gets_time_for_a_tile_by_the_square_of_its_tokens(monkeypatch):
    clock, stuck = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(encoding, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(window):
        for seconds in steps:
            clock.now += seconds
            stuck.append(real.is_stuck())
        return SimpleNamespace(error=None, vectors=[bytes(4 * len(window.tokens))])

    tower = SimpleNamespace(vision=structs.replace(VISION, most_tokens=1000), merged_edge=1)
    tower.patch_edge, tower.normalisation = 1, ([0] * 3, [1] * 3)
    tower.read_positions = lambda: lambda *sides: np.zeros((*sides, 1), np.float32)
    real = VisionEncoder(tower, SimpleNamespace(run=run, is_stuck=lambda: True))
    steps = [1]
    real.warm_up_gpu()  # 64 tokens
    steps = [15, 2]
    real.encode(bytes(3 * 128), 8, 16)
    assert stuck[1:] == [False, True]


def test_pixels_of_the_wrong_size_never_reach_the_core():
    tower = SimpleNamespace(vision=VISION, merged_edge=1, read_positions=lambda: None)
    with pytest.raises(ValueError, match="not 2 x 1 RGB pixels"):
        VisionEncoder(tower, executor=None).encode(b"rgb", 1, 2)
