"""What a client can do to a real server before it has sent a whole request."""

import asyncio
import contextlib
import json
import signal
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from bellpull.gateway.http import body, connections
from bellpull.gateway.http.server import HttpServer, listen
from testing.api import Api, C, text_of
from testing.processes import BELLPULL
from tests.support.stack import stack, until

HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"


def upload(length, key="a", path=b"/detokenize"):
    head = b"POST %s HTTP/1.1\r\nhost: localhost\r\nx-api-key: %s\r\ncontent-length: %d\r\n\r\n"
    return head % (path, key.encode(), length)


@contextlib.asynccontextmanager
async def listening(model, **settings):
    async with stack(model, api_keys=("a", "b"), **settings) as client:
        server, writers = HttpServer(client.gateway, listen("127.0.0.1", 0)), []

        async def send(data):
            reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
            writer.write(data)
            writers.append(writer)
            return reader

        send.url, send.writers, send.open = (
            server.url,
            writers,
            server._server.server_state.connections,
        )
        try:
            async with asyncio.timeout(60):
                yield send
        finally:
            for writer in writers:
                writer.transport.abort()
            await server.close()


async def status_of(reader):
    """None if the connection ends with no answer."""
    with contextlib.suppress(ConnectionError):
        if line := await reader.readline():
            return int(line.split()[1])
    return None


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
async def test_large_headers_are_refused(tiny, ending, caplog):
    async with listening(tiny) as send:
        assert await status_of(await send(HEALTH + b"x: " + b"a" * 60_000 + b"\r\n\r\n")) == 200
        assert await status_of(await send(HEALTH + b"x: " + b"a" * 70_000 + ending)) == 431
    assert "status=431" in caplog.text


async def test_whatever_stops_half_way_is_closed(tiny, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_S", 0.2)
    monkeypatch.setattr(body, "UPLOAD_S", 0.2)
    async with listening(tiny) as send:
        readers = [await send(data) for data in (b"", HEALTH, upload(10) + b"{")]
        assert [await status_of(reader) for reader in readers] == [None, None, 408]


async def test_trailers_and_pipelines_have_an_end(tiny):
    chunked = upload(0).replace(b"content-length: 0", b"transfer-encoding: chunked")
    async with listening(tiny) as send:
        assert await status_of(await send(chunked + b"0\r\nx: " + b"a" * 400_000)) is None
        assert await status_of(await send((HEALTH + b"\r\n") * 100)) is None
        few = await send((HEALTH + b"\r\n") * 3 + HEALTH + b"connection: close\r\n\r\n")
        assert (await few.read()).count(b" 200 OK") == 4


async def test_a_client_that_reads_nothing_is_dropped(tiny, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_S", 0.2)
    data = json.dumps({"content": "a" * 100_000, "with_pieces": True}).encode()
    async with listening(tiny) as send:
        await send(upload(len(data), path=b"/tokenize") + data)
        await until(lambda: send.open)
        await until(lambda: not send.open)


async def test_stalled_uploads_hold_up_only_their_own_keys_large_ones(tiny):
    large = b"{}" + b" " * (2 << 20)

    async def in_chunks():
        yield large

    async with listening(tiny, budget_bytes=4 << 20) as send:
        readers = [await send(upload(len(large)) + b"{") for _ in range(66)]
        assert await status_of(readers[-1]) == 429
        assert await status_of(await send(upload(2) + b"{}")) == 200
        assert await status_of(await send(upload(len(large), "b") + large)) == 200
        for writer in send.writers:
            writer.transport.abort()
        await until(lambda: not send.open)
        async with httpx.AsyncClient(headers={"x-api-key": "a"}, timeout=30) as client:
            assert (await client.post(f"{send.url}/detokenize", content=in_chunks())).is_success


async def test_one_key_cannot_have_every_connection(tiny):
    async with listening(tiny, max_connections=8) as send:
        for _ in range(6):
            await send(upload(10))
            await asyncio.sleep(0.02)
        assert await status_of(await send(upload(10))) == 429
        for _ in range(2):
            await send(upload(10, "b"))
            await asyncio.sleep(0.02)
        assert await status_of(await send(b"")) == 503


def test_streams_go_on_beside_more_idle_connections_than_descriptors(processes, tiny):
    flags = ("serve", "-m", tiny, "--port", 0, "--threads", 1)
    api = Api(processes.start("prlimit", "--nofile=256", *BELLPULL, *flags).ready())
    asked = {"prompt": "a", "ignore_eos": True, "max_tokens": 900, "regex": "[a-z]{2000}"}
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(api.url).port)))
        assert len(text_of(api.events(C, **asked))) >= 900


def test_a_frozen_helper_process_is_replaced(processes, tiny):
    server = processes.bellpull("serve", "-m", tiny)
    api = Api(server.ready())
    rendered = api.ask("/pages/render", texts=["*a*"])
    (helper,) = psutil.Process(server.popen.pid).children()
    helper.send_signal(signal.SIGSTOP)
    assert api.ask("/pages/render", texts=["*a*"]) == rendered
    assert not helper.is_running()
