"""Two set-ups of Bellpull, in turns: python -m benchmarks.variants PEERS nats|tracing|split"""

import argparse
import statistics
from pathlib import Path

from benchmarks.load import MODEL, Cell, rate, row, started
from tests.support.jaeger import Jaeger

EIGHT = [Cell(8, tokens=64)]
SPLIT = [*(Cell(clients, tokens=48) for clients in (1, 2, 3, 4, 8)), Cell(1, 1000, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("variant", choices=["nats", "tracing", "split"])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    engine = ("-m", args.peers / MODEL.format("Q8_0"))
    with started() as processes:
        urls = [processes.stack("memory", engine)]
        if args.variant == "nats":
            urls.append(processes.stack("nats", engine))
        elif args.variant == "split":
            urls.append(processes.stack("memory", (*engine, "--layer-split", "auto")))
        else:
            # Jaeger's own work takes from the same cores, and is counted.
            env = {k: v for k, v in Jaeger(processes).env.items() if "BSP" not in k}
            urls.append(processes.stack("memory", engine, env=env))
        row("", "Plain, tokens/s", f"With {args.variant}", "Ratio, and its standard error")
        for cell in SPLIT if args.variant == "split" else EIGHT:
            rates: list[list[float]] = [[], []]
            for turn in range(args.rounds):
                for side in (0, 1) if turn % 2 else (1, 0):
                    rates[side].append(rate(urls[side], cell))
            ratios = [b / a for a, b in zip(*rates, strict=True)]
            error = statistics.stdev(ratios) / len(ratios) ** 0.5
            medians = [f"{statistics.median(side):.0f}" for side in rates]
            row(cell, *medians, f"{statistics.geometric_mean(ratios):.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
