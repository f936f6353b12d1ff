"""What a full log of requests costs a gateway: python -m benchmarks.request_log

One gateway serves requests of one token until its log drops some. Another only hears of them.
"""

import asyncio
import statistics
import time
from typing import Any
from urllib.parse import urlsplit

import uvloop

from benchmarks.harness import cpu_s, request_bytes, resident_mib, row, started
from testing.api import Api, C
from testing.processes import wait_for

ROUND = 2000
# Its slots, its window in ms, and the clients. With the second, every request waits for a slot.
LOADS = {"No stalls": (16, 0.1, 8), "A stall in each": (4, 4, 160)}


async def send(url: str, clients: int) -> None:
    address, left = urlsplit(url), iter(range(ROUND))

    async def client() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for _ in left:
            writer.write(request_bytes(4, 1))
            await reader.readuntil(b"[DONE]\n\n\r\n0\r\n\r\n")
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))


def answer_ms(api: Any, path: str) -> str:
    def once() -> float:
        began = time.perf_counter()
        api.get(path)
        return time.perf_counter() - began

    return f"{1e3 * statistics.median(once() for _ in range(9)):.0f}"


def measure(name: str, slots: int, window_ms: float, clients: int) -> None:
    with started() as processes:
        on_nats = ("--nats", processes.nats().address, "--log-level", "warning")
        processes.paced(*on_nats[:2], "--batch", slots, "--window-ms", window_ms, "--row-ms", 0)
        processes.bellpull("allocator", *on_nats)
        serving, hearing = (processes.bellpull("gateway", *on_nats) for _ in range(2))
        url, api = serving.ready(), Api(hearing.ready())
        unknown = f"/requests?id={'0' * 32}"
        since, empty_mib, sent = api.get(unknown)["known_since"], resident_mib(hearing), 0
        before = [cpu_s(serving), cpu_s(hearing)]
        while api.get(unknown)["known_since"] == since:
            uvloop.run(send(url, clients))
            sent += ROUND
        used_us = [
            (cpu_s(p) - s) / sent * 1e6 for p, s in zip((serving, hearing), before, strict=True)
        ]
        grown_mib = resident_mib(hearing) - empty_mib
        last = Api(url).post(C, prompt="w1", max_tokens=1).headers["x-trace-id"]
        api.look_up(last)
        answers = (answer_ms(api, f"/requests?id={last}"), answer_ms(api, "/stalls?limit=30"))
        new = Api(processes.bellpull("gateway", *on_nats).url)
        began = time.monotonic()
        wait_for(lambda: not new.get("/stalls?limit=0")["not_known"], "the copy")
        costs = (f"{us:.0f}" for us in used_us)
        row(
            name,
            f"{sent:,}",
            f"{grown_mib:.0f}",
            *costs,
            *answers,
            f"{time.monotonic() - began:.1f}",
        )


def main() -> None:
    costs = ("Serving, µs a request", "Hearing, µs a request")
    row("Requests", "Until full", "MiB", *costs, "Look-up, ms", "/stalls, ms", "Copy, s")
    for name, load in LOADS.items():
        measure(name, *load)


if __name__ == "__main__":
    main()
