"""Two set-ups of Bellpull, in turns: python -m benchmarks.variants PEERS tracing|split"""

import argparse
import os
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.harness import MODEL, Cell, rate, row, started
from benchmarks.servers import PLAIN
from testing.jaeger import Jaeger

EXPORT_S = 0.6  # long enough for the spans of a round to arrive
CELLS = {"tracing": [Cell(8)]}
SPLIT = [*(Cell(clients, tokens=48) for clients in (1, 2, 3, 4, 8)), Cell(1, 1000, 1)]


def cpu_beside_the_stages() -> float:
    """In seconds, over all the processes that were started."""
    tasks = [
        t
        for child in psutil.Process().children()
        for t in Path(f"/proc/{child.pid}/task").iterdir()
    ]
    others = [task for task in tasks if not (task / "comm").read_text().startswith("stage-")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in others) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("variant", choices=["tracing", "split"])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    engine = ("-m", args.peers / MODEL.format("Q8_0"), *PLAIN)
    with started() as processes:
        urls = [processes.stack("memory", engine)]
        if args.variant == "split":
            urls.append(processes.stack("memory", (*engine, "--layer-split", "auto")))
        else:
            # Jaeger's own work takes from the same cores, and is counted.
            env = Jaeger(processes).env | {"OTEL_BSP_SCHEDULE_DELAY": "500"}
            urls.append(processes.stack("memory", engine, env=env))
        row("", "Plain, tokens/s", f"With {args.variant}", "Ratio, and its standard error")
        for cell in CELLS.get(args.variant, SPLIT):
            beside_s = [0.0, 0.0]
            rates: list[list[float]] = [[], []]
            for turn in range(args.rounds):
                for side in (0, 1) if turn % 2 else (1, 0):
                    before_s = cpu_beside_the_stages()
                    rates[side].append(rate(urls[side], cell))
                    if args.variant == "tracing":
                        time.sleep(EXPORT_S)
                    beside_s[side] += cpu_beside_the_stages() - before_s
            ratios = [b / a for a, b in zip(*rates, strict=True)]
            error = statistics.stdev(ratios) / len(ratios) ** 0.5
            medians = [f"{statistics.median(side):.0f}" for side in rates]
            row(cell, *medians, f"{statistics.geometric_mean(ratios):.3f} ± {error:.3f}")
            if args.variant == "tracing":
                # Processor time is far less noisy than the rates, and bounds tracing's cost.
                busy_s = sum(cell.clients * cell.tokens / r for r in rates[1]) * len(
                    os.sched_getaffinity(0)
                )
                share = (beside_s[1] - beside_s[0]) / busy_s
                print(f"Tracing takes {share:.2%} of the processors' time.")


if __name__ == "__main__":
    main()
