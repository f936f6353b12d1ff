"""HTTP as clients and proxies speak it, on a real socket, read back by h11."""

import asyncio
import json
import socket

import h11
import openai
import pytest

from bellpull.gateway.http.server import HttpServer, listen
from tests.support.stack import stack

BODY = b'{"content": "abc"}'
SIZED = b"content-length: %d\r\n\r\n%s" % (len(BODY), BODY)
CHUNKED = b"transfer-encoding: chunked\r\n\r\n2\r\n%s\r\n10\r\n%s\r\n0\r\n\r\n" % (
    BODY[:2],
    BODY[2:],
)
# As Java 17's HttpClient sends it.
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n"


def head(line):
    return line + b" HTTP/1.1\r\nhost: localhost\r\n"


class Wire:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def response(self, method="POST"):
        parser, body = h11.Connection(h11.CLIENT), b""
        parser.send(h11.Request(method=method, target="/", headers=[("host", "a")]))
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await self.reader.read(1))  # never into the next response
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                status = event.status_code
        return status, body


@pytest.fixture
async def wire(tiny):
    async with stack(tiny) as client:
        listener = listen("127.0.0.1", 0)
        server = HttpServer(client.gateway, listener)
        wire = Wire(*await asyncio.open_connection(*listener.getsockname()))
        wire.expected = (200, (await client.post("/tokenize", content=BODY)).content)
        assert json.loads(wire.expected[1])["tokens"]
        wire.url = server.url
        yield wire
        wire.writer.transport.abort()
        await server.close()


async def test_every_spelling_of_a_request_gets_the_same_answer(wire):
    requests = [
        *(head(b"POST /tokenize") + H2C + body for body in (SIZED, CHUNKED)),
        head(b"POST /tokenize") + CHUNKED,
        head(b"POST /tokenize") + b"expect: 100-continue\r\n" + H2C + SIZED,
        *(head(b"POST " + path) + SIZED for path in (b"/tokenize/", b"//tokenize", b"/tokenize?a")),
        head(b"POST http://localhost:8080/tokenize") + SIZED,
    ]
    wire.writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for request in requests:
        for at in range(0, len(request), 7):
            wire.writer.write(request[at : at + 7])
            await asyncio.sleep(0)
        assert await wire.response() == wire.expected, request
    wire.writer.write(b"".join(requests))
    assert [await wire.response() for _ in requests] == [wire.expected] * len(requests)


async def test_a_client_that_waits_for_100_continue_gets_it(wire):
    wire.writer.write(head(b"POST /tokenize") + b"Expect: 100-Continue\r\n" + SIZED[: -len(BODY)])
    assert await wire.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.writer.write(BODY)
    assert await wire.response() == wire.expected


async def test_head_is_get_without_the_body(wire):
    for path in (b"/health", b"/v1/health/", b"/v1//models", b"/v1/models/", b"/metrics", b"/"):
        wire.writer.write(head(b"HEAD " + path) + b"\r\n" + head(b"GET " + path) + H2C + b"\r\n")
        assert await wire.response("HEAD") == (200, b"")
        status, body = await wire.response("GET")
        assert (status, len(body) > 10) == (200, True)


async def test_a_stream_over_http_1_0_has_no_chunks(wire):
    body = b'{"prompt": "a", "max_tokens": 3, "stream": true}'
    line = b"POST /v1/completions HTTP/1.0\r\n"
    wire.writer.write(line + b"content-length: %d\r\n\r\n%s" % (len(body), body))
    headers, _, events = (await wire.reader.read()).partition(b"\r\n\r\n")
    assert b"chunked" not in headers
    assert events.startswith(b"data: {")
    assert events.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"\x16\x03\x01\x02\x00\x01", "TLS"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/2"),
        (head(b"CONNECT localhost:443") + b"\r\n", "no proxy"),
    ],
)
async def test_another_protocol_is_told_what_is_spoken_here(wire, sent, cause):
    wire.writer.write(sent)
    status, body = await wire.response()
    assert (status, cause in json.loads(body)["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("asked", "status", "cause"),
    [
        ("GET /v1/chat/completions", 405, "takes POST, not GET"),
        ("POST /health", 405, "takes GET, not POST"),
        ("POST /v1/chat", 404, "try POST /v1/chat/completions"),
        ("POST /v1/v1/messages", 404, "take it off the base URL"),
        ("GET /monitor", 404, "--no-webui"),
        ("POST /classify", 501, "/v1/rerank"),
        ("POST /lora-adapters", 501, "each request picks its own"),
        *((a, 501, "bellpull pull") for a in ("POST /models", "GET /models/sse")),
        ("POST /props", 501, "cannot be changed"),
        ("POST /slots/0?action=save", 501, "save, restore or erase"),
        ("GET /v1/responses/resp_1", 501, "stores nothing"),
    ],
)
async def test_a_request_with_no_route_is_told_why(tiny, asked, status, cause):
    async with stack(tiny, has_pages=False) as client:
        response = await client.request(*asked.split())
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)
    assert status != 405 or f"takes {response.headers['allow']}," in cause


async def test_the_sdk_does_not_retry_an_absent_feature(wire, caplog):
    async with openai.AsyncOpenAI(base_url=f"{wire.url}/v1", api_key="a") as client:
        with pytest.raises(openai.APIStatusError, match="no model here embeds"):
            await client.embeddings.create(model="m", input="a")
    assert caplog.text.count("status=501") == 1


async def test_the_monitor_keeps_its_relative_links_behind_a_slash(tiny):
    async with stack(tiny) as client:
        response = await client.get("/monitor/", follow_redirects=True)
    assert (response.status_code, response.url.path) == (200, "/monitor")
