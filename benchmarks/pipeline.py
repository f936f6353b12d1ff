"""A simulation: the real services and stage threads over stages that sleep 4 ms + 1 ms a row.

python -m benchmarks.pipeline
"""

import statistics

from benchmarks.harness import Cell, rate, row, started

POLICIES = {"spread": (), "lru, no regrouping": ("--slot-policy", "lru", "--no-regroup")}
TWO_CLIENT_ROUNDS = 200
OTHER_ROUNDS = 8


def main() -> None:
    row("Stages, slots", "Placement", "Clients", "Tokens/s", "Of c times one", "Worst of median")
    for stages, slots in ((2, 4), (4, 8)):
        for name, flags in POLICIES.items():
            with started() as processes:
                shape = ("--stages", stages, "--batch", slots, "--window-ms", 4, "--row-ms", 1)
                url, alone = processes.paced(*shape, *flags).ready(), 0.0
                for clients in range(1, stages + 1):
                    rounds = TWO_CLIENT_ROUNDS if clients == 2 else OTHER_ROUNDS
                    cell = Cell(clients, 1, 64 // stages if clients == 2 else 64)
                    rates = [rate(url, cell) for _ in range(rounds)]
                    median = statistics.median(rates)
                    alone = alone or median
                    shares = (median / (clients * alone), min(rates) / median)
                    row(
                        f"{stages}, {slots}",
                        name,
                        clients,
                        f"{median:.0f}",
                        *(f"{s:.1%}" for s in shares),
                    )


if __name__ == "__main__":
    main()
