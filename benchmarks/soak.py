"""Resident memory under steady traffic in which a third of the clients hang up.

python -m benchmarks.soak [--minutes 20]
"""

import argparse
import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import Cell, rate, request_bytes, resident_mib, row, started
from testing.api import Api
from testing.processes import wait_for

CLIENTS = 48  # for 32 slots, so some hang up in the queue
READINGS = 10


async def client(url: str, outcomes: Counter[str]) -> None:
    address = urlsplit(url)
    while True:
        prompt_tokens = random.randint(1, 200)
        if random.random() < 2 / 3:
            await asyncio.to_thread(rate, url, Cell(1, prompt_tokens, random.randint(1, 60)))
            outcomes["finished"] += 1
            continue
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        more = {"stream": random.random() < 0.7, "n": random.choice([1, 3])}
        writer.write(request_bytes(prompt_tokens, 2000, **more))
        try:
            await asyncio.sleep(random.uniform(0, 2))
        finally:
            writer.transport.abort()
        outcomes["hung up"] += 1


async def soak(url: str, services: dict[str, Any], minutes: float) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(CLIENTS))
    outcomes: Counter[str] = Counter()
    row("Minute", "Finished", "Hung up", *(f"{name}, MiB" for name in services))
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(client(url, outcomes)) for _ in range(CLIENTS)]
        for reading in range(1, READINGS + 1):
            await asyncio.sleep(60 * minutes / READINGS)
            sizes = (f"{resident_mib(process):.1f}" for process in services.values())
            row(
                f"{minutes * reading / READINGS:g}",
                outcomes["finished"],
                outcomes["hung up"],
                *sizes,
            )
        for task in clients:
            task.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()
    with started() as processes:
        on_nats = ("--nats", processes.nats().address)
        pace = ("--stages", 2, "--batch", 32, "--window-ms", 8, "--row-ms", 0.02)
        services = {
            "Gateway": processes.bellpull("gateway", *on_nats),
            "Allocator": processes.bellpull("allocator", *on_nats),
            "Engine": processes.paced(*on_nats, *pace, "--kv-tokens", 4096),
        }
        api = Api(services["Gateway"].ready())
        asyncio.run(soak(api.url, services, args.minutes))
        wait_for(lambda: api.metric("bellpull_kv_tokens", state="used") == 0, "every page")
        preemptions = api.metric("bellpull_preemptions_total")
        print(f"No page is left in use, after {preemptions:.0f} preemptions.")


if __name__ == "__main__":
    main()
