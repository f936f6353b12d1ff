"""What a JSON schema costs: python -m benchmarks.structured PEERS

Both sides write equally many tokens, and speculation is off, as it would favour the JSON.
"""

import argparse
from pathlib import Path

from bellpull.cli.bench import Workload, run_round
from bellpull.cli.client import ApiClient
from benchmarks.harness import MODEL, SAMPLING, row, spread, started
from benchmarks.servers import start_bellpull

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "guest"]},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "about"],
}
# More people than fit, so that the token limit ends every reply.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    workloads = [
        Workload(None, 32, args.tokens, extra=SAMPLING | more)
        for more in ({}, {"json_schema": PEOPLE})
    ]
    row("Clients", "Free, tokens/s", "Under a schema", "Ratio")
    with started() as processes:
        server = ApiClient(start_bellpull(processes, args.peers / MODEL.format("Q8_0")), None)
        run_round(server, workloads[1], 1)  # the first grammar starts llguidance
        for clients in args.clients:
            rounds = [
                [run_round(server, workload, clients) for workload in workloads]
                for _ in range(args.rounds)
            ]
            if any(r.tokens != clients * args.tokens for pair in rounds for r in pair):
                raise RuntimeError("a reply ended before its token limit")
            free, held = ([r.tokens_per_s for r in side] for side in zip(*rounds, strict=True))
            ratios = [b / a for a, b in zip(free, held, strict=True)]
            row(clients, spread(free), spread(held), spread(ratios, 2))


if __name__ == "__main__":
    main()
