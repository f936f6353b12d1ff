"""The compose fleet, as processes: engines that share a machine, and a gateway that freezes.

python -m benchmarks.fleet MODEL.gguf [--rounds 5]
"""

import argparse
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

from bellpull.engine.loading.machine import default_threads
from benchmarks.harness import Cell, rate, row, spread, started
from benchmarks.servers import PLAIN
from testing.api import Api
from testing.compose import deployed
from testing.processes import wait_for

CELLS = (Cell(1, tokens=64), Cell(6, tokens=64))
FREEZES = 10


def _start(processes: Any, model: Path, engines: int, threads: int) -> str:
    on_nats = ("--nats", processes.nats().address)
    for _ in range(engines):
        processes.bellpull("engine", *on_nats, "-m", model, *PLAIN, "--batch", 8, "-t", threads)
    processes.bellpull("allocator", *on_nats)
    url = str(processes.bellpull("gateway", *on_nats).ready())
    wait_for(lambda: len(Api(url).get("/slots")) == 8 * engines, "every engine")
    return url


def compare_engines(model: Path, rounds: int) -> None:
    cores = default_threads()
    fleets = {
        "One engine": (1, 0),
        "Two, by default": (2, 0),
        f"Two, `--threads {cores // 2}`": (2, cores // 2),
        f"Two, `--threads {cores}`": (2, cores),
    }
    with started() as processes:
        urls = [_start(processes, model, *fleet) for fleet in fleets.values()]
        row("Share of one engine's rate", *list(fleets)[1:])
        for cell in CELLS:
            rates = [[rate(url, cell) for url in urls] for _ in range(rounds + 1)][1:]
            shares = [[own[index] / own[0] for own in rates] for index in range(1, len(urls))]
            row(cell, *(spread(share, 2) for share in shares))


def freeze_gateways(model: Path) -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as folder, deployed(folder, model, gateway=3) as fleet:
        frozen = fleet.of("gateway")[0].process
        for _ in range(FREEZES):
            time.sleep(1 + random.random())  # any moment between two checks
            frozen.signal(signal.SIGSTOP)
            began = time.monotonic()
            fleet.wait_for_gateways(2)
            seconds.append(time.monotonic() - began)
            frozen.signal(signal.SIGCONT)
            fleet.wait_for_gateways(3)
    print(f"A frozen gateway is out of the rotation after {spread(seconds, 2)} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    compare_engines(given.model.resolve(), given.rounds)
    freeze_gateways(given.model.resolve())


if __name__ == "__main__":
    main()
