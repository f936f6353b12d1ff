"""A real allocator on one core, over NATS: python -m benchmarks.allocator

The gateway and the engines are stand-ins in this process, because that many real ones would not
fit beside it. They send what real ones do: a snapshot when a sequence begins, when it ends and
every tick, with its pages. Half of the slots are kept busy.
"""

import argparse
import asyncio
import os
import random
from collections import deque
from functools import partial
from itertools import count
from typing import Any

import uvloop

from bellpull.bus.base import Headers, Ticker
from bellpull.bus.nats import NatsBus
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.pages import short_id
from bellpull_schemas.sampling import Sampling
from benchmarks.harness import cpu_s, row, started
from testing.processes import BELLPULL

SLOTS = 16
PROMPT = list(range(128))
SYSTEM_PAGES = [1, 2]  # a prefix that all prompts share
IN_FLIGHT = 200
MEASURED_S = 8
TRACE = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}


class StandIns:
    def __init__(self, bus: NatsBus, engines: int) -> None:
        self.placed = 0
        self._bus = bus
        self._ids = count()
        self._running: deque[tuple[m.Snapshot, int, list[int]]] = deque()
        self._engines = [
            m.Snapshot(
                m.EngineStatus(f"engine-{n}", "model", "card", "ids", "", 8192, 8192, SLOTS, 2, 2),
                serial=0,
                slots=[m.Slot() for _ in range(SLOTS)],
            )
            for n in range(engines)
        ]
        for engine in self._engines:
            bus.subscribe(subjects.engine(engine.status.engine), partial(self._receive, engine))
        Ticker(self._tick)

    def _report(self, engine: m.Snapshot, **changes: Any) -> None:
        engine.serial += 1
        snapshot = m.Snapshot(engine.status, engine.serial, engine.slots, **changes)
        self._bus.publish(subjects.ALLOCATOR, snapshot)

    def _tick(self) -> None:
        self._bus.publish(subjects.FROM_GATEWAYS, m.Heartbeat("gateway"))
        for engine in self._engines:
            self._report(engine)

    def submit(self) -> None:
        number = next(self._ids)
        hashes = SYSTEM_PAGES + [random.getrandbits(64) for _ in range(6)]
        attempts = [m.Attempt(number, 0, [], len(PROMPT))]
        facts = ("gateway", f"r{number}", "model", "ids", "", PROMPT, hashes, 128)
        self._bus.publish(subjects.ALLOCATOR, m.Submit(*facts, Sampling(), attempts), TRACE)

    def _receive(self, engine: m.Snapshot, message: m.Message, headers: Headers) -> None:
        if isinstance(message, m.Resync):
            self._report(engine, reset=True, added=SYSTEM_PAGES)
        if not isinstance(message, m.Placement):
            return
        (booking,), hashes = message.bookings, message.submit.page_hashes
        slot = engine.slots[booking.slot]
        if not slot.busy and slot.uses == booking.uses:
            self.placed += 1
            slot.busy, slot.uses = True, slot.uses + 1
            slot.owner, slot.request = short_id(""), short_id(message.submit.request)
            self._running.append((engine, booking.slot, hashes[2:]))
            self._report(engine, added=hashes[2:])
        if len(self._running) > len(self._engines) * SLOTS // 2:
            oldest, number, pages = self._running.popleft()
            oldest.slots[number].busy, oldest.slots[number].last_used = False, self.placed
            oldest.slots[number].request = 0
            self._report(oldest, removed=pages)
        self.submit()


async def measure(url: str, engines: int, allocator: Any) -> None:
    bus = NatsBus([url])
    stand_ins = StandIns(bus, engines)
    bus.open()
    await asyncio.sleep(1)
    for _ in range(IN_FLIGHT):
        stand_ins.submit()
    await asyncio.sleep(3)
    now = asyncio.get_running_loop().time
    placed, used_s, began = stand_ins.placed, cpu_s(allocator), now()
    await asyncio.sleep(MEASURED_S)
    placed, used_s, elapsed_s = stand_ins.placed - placed, cpu_s(allocator) - used_s, now() - began
    row(
        engines,
        f"{placed / elapsed_s:,.0f}",
        f"{used_s / elapsed_s:.0%}",
        round(used_s / placed * 1e6),
    )
    await bus.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, nargs="+", default=[64, 640])
    args = parser.parse_args()
    own = max(os.sched_getaffinity(0))
    row("Engines", "Placements/s", "Allocator's core", "µs/placement")
    for engines in args.engines:
        with started() as processes:
            url = processes.nats().address
            allocator = processes.start("taskset", "-c", own, *BELLPULL, "allocator", "--nats", url)
            allocator.says("connected to NATS")
            uvloop.run(measure(url, engines, allocator))


if __name__ == "__main__":
    main()
