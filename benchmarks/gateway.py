"""One gateway on one core, in front of a paced engine: python -m benchmarks.gateway

Everything else, the clients too, shares another core. Tokens are counted at the clients.
"""

import argparse
import asyncio
import os
import resource
from typing import Any
from urllib.parse import urlsplit

import uvloop

from benchmarks.harness import cpu_s, request_bytes, resident_mib, row, started
from testing.processes import BELLPULL

MEASURED_S = 10


class TokenCounter(asyncio.Protocol):
    def __init__(self) -> None:
        self.tokens = 0
        self.is_open = True

    def data_received(self, data: bytes) -> None:
        self.tokens += data.count(b" w")  # how each of the paced model's tokens begins

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False


async def measure(url: str, streams: int, services: dict[str, Any]) -> None:
    loop, address, clients, transports = asyncio.get_running_loop(), urlsplit(url), [], []
    idle_mib = resident_mib(services["gateway"])
    for number in range(streams):
        transport, client = await loop.create_connection(
            TokenCounter, str(address.hostname), address.port or 80
        )
        transport.write(request_bytes(4, 4000))
        clients.append(client)
        transports.append(transport)
        if number % 10 == 0:
            await asyncio.sleep(0.02)
    async with asyncio.timeout(120):
        while not all(client.tokens for client in clients):
            await asyncio.sleep(0.2)
    await asyncio.sleep(2)
    before = [client.tokens for client in clients]
    cpu_before, began = [cpu_s(process) for process in services.values()], loop.time()
    await asyncio.sleep(MEASURED_S)
    elapsed_s = loop.time() - began
    used_s = [cpu_s(p) - s for p, s in zip(services.values(), cpu_before, strict=True)]
    got = [client.tokens - tokens for client, tokens in zip(clients, before, strict=True)]
    if not all(client.is_open for client in clients):
        raise RuntimeError("a stream was dropped")
    grown_kib = (resident_mib(services["gateway"]) - idle_mib) * 1024
    speeds = (f"{sum(got) / elapsed_s:,.0f}", f"{min(got) / elapsed_s:.1f}")
    costs = (f"{s / sum(got) * 1e6:.1f}" for s in used_s)
    row(streams, *speeds, f"{used_s[0] / elapsed_s:.0%}", round(grown_kib / streams), *costs)
    for transport in transports:
        transport.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--window-ms", type=float, default=25)
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    shared, own = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {shared})
    costs = [f"{name}, µs/token" for name in ("Gateway", "Engine", "Allocator", "NATS")]
    row("Streams", "Tokens/s", "Slowest stream", "Gateway's core", "KiB/stream", *costs)
    for streams in args.streams:
        with started() as processes:
            broker = processes.nats()
            on_nats = ("--nats", broker.address)
            pace = ("--window-ms", args.window_ms, "--row-ms", 0)
            engine = processes.paced(*on_nats, "--batch", streams, *pace)
            allocator = processes.bellpull("allocator", *on_nats)
            gateway = processes.start(
                "taskset", "-c", own, *BELLPULL, "gateway", "--port", 0, *on_nats
            )
            services = {
                "gateway": gateway,
                "engine": engine,
                "allocator": allocator,
                "nats": broker,
            }
            uvloop.run(measure(gateway.ready(), streams, services))


if __name__ == "__main__":
    main()
