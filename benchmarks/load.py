"""Streaming clients for any OpenAI-compatible server, light enough to share its cores."""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from tests.support.processes import Processes

SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}
MODEL = "gguf/SmolLM2-360M-Instruct-{}.gguf"  # in the peers' folder
GRANITE = "gguf/granite-3.1-1b-a400m-instruct-{}.gguf"


class Cell(NamedTuple):
    clients: int
    prompt_tokens: int = 32
    tokens: int = 128

    def __str__(self) -> str:
        if self.tokens == 1:
            return f"{self.prompt_tokens:,}-token prompt"
        return f"{self.clients} client{'s' * (self.clients > 1)}"


@contextlib.contextmanager
def started() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, Processes(folder) as processes:
        yield processes


def request_bytes(prompt_tokens: int, tokens: int, **more: Any) -> bytes:
    """Random token ids, so that no cache has seen the prompt and every server reads as many."""
    body = {"prompt": random.choices(range(300, 1000), k=prompt_tokens), "max_tokens": tokens}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **SAMPLING, **more}
    data = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


async def stream(url: str, prompt_tokens: int, tokens: int) -> None:
    parts = urlsplit(url)
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
    with contextlib.closing(writer):
        writer.write(request_bytes(prompt_tokens, tokens))
        if b" 200 " not in (status := await reader.readline()):
            raise RuntimeError(f"{url} answered {status!r}")
        tail = b""
        while b"[DONE]" not in tail:
            if not (more := await reader.read(1 << 16)) or b'"error"' in more:
                raise RuntimeError(f"the stream was cut: {more[-300:]!r}")
            tail = tail[-2000:] + more
        if b'"completion_tokens":%d,' % tokens not in tail:
            raise RuntimeError(f"asked for {tokens} tokens, but got {tail[-500:]!r}")


def rate(url: str, cell: Cell) -> float:
    """Tokens a second, from the first request to the last byte: of the prompt, if there is no
    reply to speak of, and otherwise of the replies."""

    async def one_round() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(stream(url, *cell[1:]) for _ in range(cell.clients)))
        return time.perf_counter() - began

    counted = cell.prompt_tokens if cell.tokens == 1 else cell.tokens
    return cell.clients * counted / asyncio.run(one_round())


def spread(values: Sequence[float], digits: int = 0) -> str:
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def cpu_s(process: Any) -> float:
    return float(sum(psutil.Process(process.popen.pid).cpu_times()[:2]))


def resident_mib(process: Any) -> float:
    return float(psutil.Process(process.popen.pid).memory_info().rss / 2**20)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
