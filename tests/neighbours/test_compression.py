"""A compressed body is read like a plain one, and cannot take more than a plain one."""

import gzip
import json
import threading
import tracemalloc
import zlib

import pytest

from bellpull.gateway.http import body
from bellpull.gateway.http.compression import zstd
from tests.support.stack import stack

COMPRESS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
ASKED = json.dumps({"content": "Grüße, world. " * 400}, ensure_ascii=False).encode()


def post(client, data, encoding):
    return client.post("/tokenize", content=data, headers={"content-encoding": encoding})


async def test_each_encoding_gives_the_plain_bodys_answer(tiny):
    sent = [(name, compress(ASKED)) for name, compress in COMPRESS.items()]
    sent += [("X-GZIP", gzip.compress(ASKED)), ("identity", ASKED)]
    sent += [(n, COMPRESS[n](ASKED[:99]) + COMPRESS[n](ASKED[99:])) for n in ("gzip", "zstd")]
    async with stack(tiny) as client:
        expected = await client.ask("/tokenize", **json.loads(ASKED))
        for encoding, data in sent:
            assert (await post(client, data, encoding)).json() == expected, encoding


@pytest.mark.parametrize("encoding", ["br", "gzip, zstd"])
async def test_another_encoding_is_told_which_are_taken(tiny, encoding):
    async with stack(tiny) as client:
        response = await post(client, ASKED, encoding)
    assert response.status_code == 415
    assert response.headers["accept-encoding"] == "gzip, deflate, zstd"
    assert f"'{encoding}' is not supported; send one of gzip, deflate, zstd" in response.text


@pytest.mark.parametrize("encoding", COMPRESS)
async def test_a_broken_body_is_blamed_on_its_encoding(tiny, encoding):
    whole, empty = COMPRESS[encoding](ASKED), COMPRESS[encoding](b"")
    async with stack(tiny) as client:
        for data in (ASKED, b"", whole[:-1], whole + b"more", empty * 10_000 + whole):
            response = await post(client, data, encoding)
            assert response.status_code == 400
            assert f"cannot be read as {encoding}" in response.text


@pytest.mark.parametrize("encoding", COMPRESS)
async def test_a_bomb_is_refused_off_the_event_loop_in_bounded_memory(tiny, encoding, monkeypatch):
    bomb, threads = COMPRESS[encoding](bytes(64 << 20)), set()

    def watched(*arguments, real=body.decompressed):
        threads.add(threading.current_thread())
        return real(*arguments)

    monkeypatch.setattr(body, "decompressed", watched)
    async with stack(tiny) as client:
        tracemalloc.start()
        response = await post(client, bomb, encoding)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (response.status_code, peak < 24 << 20) == (413, True)
        assert len(threads - {threading.current_thread()}) == len(threads) == 1
        for size, status in ((8 << 20, 200), ((8 << 20) + 1, 413)):
            data = COMPRESS[encoding](b"{}".ljust(size))
            assert (await post(client, data, encoding)).status_code == status


async def test_a_compressed_body_is_charged_as_the_plain_one(tiny, monkeypatch):
    async with stack(tiny) as client:
        reading, charged = client.gateway.budgets.reading, []

        def take(owner, size, real=reading.take):
            charged.append(size)
            return real(owner, size)

        monkeypatch.setattr(reading, "take", take)
        await post(client, ASKED, "identity")
        await post(client, zstd.compress(ASKED), "zstd")
    assert charged[0] == charged[1] > len(ASKED)
