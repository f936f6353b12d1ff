"""What one client can send to make a server suffer. `benchmarks.neighbours` runs them."""

import asyncio
import base64
import contextlib
import io
import json
import random
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

KEY = "flooder"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "Once", "ignore_eos": True, "stream": True}


class Flood(NamedTuple):
    name: str
    connections: int  # at the usual size
    bytes_for: Callable[[int], bytes]  # what the connection with this number sends
    is_varied: bool = False  # whether each connection sends other bytes
    reads: bool = True
    has_images: bool = False
    most_files: int | None = None
    kv_tokens: int = 16384


def post(path: str, body: dict[str, Any]) -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
    return f"{head}connection: close\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data


def said(content: Any, **more: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **more}


def _images(number: int, edge: int, count: int, mode: str = "RGB") -> bytes:
    parts = []
    for index in range(count):
        file = io.BytesIO()
        Image.new(mode, (edge, edge), (number % 256, index, 0)).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return post(CHAT, said(parts))


def _breakers(_: int) -> bytes:
    breakers = [f"speaker {n}: said this" for n in range(64)]
    fields = {"n": 8, "dry_multiplier": 0.8, "dry_sequence_breakers": breakers}
    return post(COMPLETE, ENDLESS | fields)


def _grammar(number: int) -> bytes:
    names = (f"field_{number}_{n}" for n in range(1500))
    schema = {"type": "object", "properties": {name: {"maxLength": 50} for name in names}}
    return post(COMPLETE, {"prompt": "a", "json_schema": schema, "max_tokens": 4})


def _long_prompts(number: int, prompts: int, tokens: int, **more: Any) -> bytes:
    rng = random.Random(number)
    ids = [rng.choices(range(300, 999), k=tokens) for _ in range(prompts)]
    return post(COMPLETE, ENDLESS | {"prompt": ids} | more)


_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 2048
_COUNT = "/v1/messages/count_tokens"
_TOO_MANY_LOGPROBS = {"stream": False, "n": 16, "logprobs": 20}

FLOODS = [
    Flood("`n: 16` with no limit", 1, lambda _: post(COMPLETE, ENDLESS | {"n": 16})),
    Flood("Requests of `n: 128`", 250, lambda _: post(COMPLETE, ENDLESS | {"n": 128})),
    Flood("64 DRY breakers, `n: 8`", 1, _breakers),
    Flood("Counting 8 MB of digits", 1, lambda _: post(_COUNT, said("12345.678," * 800_000))),
    Flood(
        "2,000,000 wrong tokens", 1, lambda _: post("/detokenize", {"tokens": ["a"] * 2_000_000})
    ),
    Flood(
        "2,000,000 right tokens", 1, lambda _: post("/detokenize", {"tokens": [500] * 2_000_000})
    ),
    Flood(
        "Pieces of 2 MB, never read",
        1,
        lambda _: post("/tokenize", {"content": "1" * 2_000_000, "with_pieces": True}),
        reads=False,
    ),
    Flood("60,000 empty blocks", 1, lambda _: post("/v1/messages", said([{}] * 60_000))),
    Flood("128 prompts of 8,000 tokens", 1, lambda n: _long_prompts(n, 128, 8000), True),
    Flood(
        "Prompts that fill the KV pool",
        16,
        lambda n: _long_prompts(n, 1, 600),
        True,
        kv_tokens=4096,
    ),
    Flood("Too many log-probabilities", 1, lambda _: post(COMPLETE, ENDLESS | _TOO_MANY_LOGPROBS)),
    Flood("Templates of 4,096 turns", 20, lambda _: post("/apply-template", {"messages": _TURNS})),
    Flood("Schemas of 1,500 fields", 20, _grammar, True),
    Flood(
        "Uploads that stop half-way", 150, lambda _: post(CHAT, said("a" * 8_000_000))[: 4 << 20]
    ),
    Flood("A header of 64 MiB", 1, lambda _: b"GET /health HTTP/1.1\r\nx: " + b"a" * (64 << 20)),
    Flood("Idle connections, `ulimit -n 256`", 300, lambda _: b"", most_files=256),
    Flood("Four tiny images each", 12, lambda n: _images(n, 8, 4), True, has_images=True),
    Flood(
        "An image of 64 million pixels", 1, lambda _: _images(0, 8000, 1, "RGBA"), has_images=True
    ),
]


def run(flood: Flood, port: int, count: int, seconds: float, pipe: Any) -> None:
    """Run as a process. It waits for a message on `pipe`, floods, and sends the answers back."""
    made = [flood.bytes_for(number) for number in range(count if flood.is_varied else 1)]
    answers = ["open"] * count

    async def send(number: int) -> None:
        with contextlib.suppress(ConnectionError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            data = memoryview(made[number % len(made)])
            with contextlib.suppress(ConnectionError):
                for start in range(0, len(data), 1 << 16):
                    writer.write(data[start : start + (1 << 16)])
                    await writer.drain()
            if line := await reader.readline():
                answers[number] = line.split()[1].decode()
            while flood.reads and await reader.read(1 << 16):
                pass
            if line and not flood.reads:
                await asyncio.sleep(seconds)
            writer.close()
        if answers[number] == "open":
            answers[number] = "closed"

    async def send_all() -> None:
        pipe.send("ready")
        pipe.recv()
        await asyncio.wait([asyncio.create_task(send(n)) for n in range(count)], timeout=seconds)
        pipe.send(dict(sorted(Counter(answers).items())))

    asyncio.run(send_all())
