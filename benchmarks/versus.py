"""Bellpull against llama-server, in turns: python -m benchmarks.versus PEERS

Every round starts a fresh server. The peer first tries several sets of flags for each cell, and
keeps its best; Bellpull runs with its defaults.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from benchmarks.harness import GRANITE, MODEL, Cell, rate, row, spread, started
from tests.support.api import Api
from tests.support.processes import free_port, is_healthy, wait_for

CELLS = [Cell(1), Cell(8), Cell(1, 1000, 1)]
PEER_FLAGS = ["-fa on", "-fa off", "-fa off -kvu -ub 1024 --cache-ram 0"]


def checked_rate(url: str, cell: Cell) -> float:
    """A server that writes garbage is not worth timing. This warms it up as well."""
    if (text := Api(url).text("one, two, three, four, five,", max_tokens=3)) != " six, seven":
        raise RuntimeError(f"the server counts on with {text!r}")
    return rate(url, cell)


def ours(model: Path, cell: Cell) -> float:
    with started() as processes:
        return checked_rate(processes.stack("memory", ("-m", model)), cell)


def llama_server(
    processes: Any, peers: Path, model: Path, cell: Cell, flags: str
) -> tuple[Any, str]:
    port, threads = free_port(), len(os.sched_getaffinity(0))
    sizes = ("-t", threads, "-np", cell.clients, "-c", max(2048, 256 * cell.clients))
    program, url = peers / "peers/llama/bin/llama-server", f"http://127.0.0.1:{port}"
    server = processes.start(program, "-m", model, "--port", port, *sizes, *flags.split())
    wait_for(lambda: is_healthy(url), "llama-server")
    return server, url


def theirs(peers: Path, model: Path, cell: Cell, flags: str) -> float:
    with started() as processes:
        return checked_rate(llama_server(processes, peers, model, cell, flags)[1], cell)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--moe", action="store_true", help="granite at Q4_K_M, all experts held")
    args = parser.parse_args()
    model = args.peers / (GRANITE.format("Q4_K_M") if args.moe else MODEL.format("Q8_0"))
    row("", "Bellpull, tokens/s", "llama-server, tokens/s", "Ratio", "Its flags")
    for cell in CELLS[:2] if args.moe else CELLS:
        trial = cell._replace(tokens=min(cell.tokens, 48))
        flags = max(PEER_FLAGS, key=lambda f: theirs(args.peers, model, trial, f))
        pairs = [
            (ours(model, cell), theirs(args.peers, model, cell, flags)) for _ in range(args.rounds)
        ]
        sides = [spread(side) for side in zip(*pairs, strict=True)]
        row(cell, *sides, spread([a / b for a, b in pairs], 2), f"`{flags}`")


if __name__ == "__main__":
    main()
