"""How cost grows with the context and with the streams: python -m benchmarks.scaling PEERS"""

import argparse
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from bellpull.cli.bench import TOKEN_IDS, StreamTiming, Workload, time_stream
from bellpull.cli.client import ApiClient
from benchmarks.harness import MODEL, NO_END, SAMPLING, Cell, rate, row, spread, started
from benchmarks.servers import start_bellpull

SMALL = "gguf/SmolLM2-135M-Instruct-Q8_0.gguf"
CONTEXTS = (2000, 4000, 8000, 16000, 32000)
STREAMS = (1, 4, 16, 64, 256)
SHORT, LONG, CLIENTS = 16, 4000, 4
TOKENS = 48


def replies(url: str, prompts: list[list[int]], tokens: int = TOKENS) -> list[StreamTiming]:
    server, start = ApiClient(url, None), threading.Barrier(len(prompts))
    workloads = [
        Workload(None, 0, tokens, True, SAMPLING | NO_END | {"prompt": p}) for p in prompts
    ]
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda workload: time_stream(server, workload, start), workloads))


def step_ms(streams: list[StreamTiming]) -> float:
    """The median stream's time for a token after its first."""
    return 1e3 * median((s.arrivals[-1] - s.arrivals[0]) / (s.tokens - 1) for s in streams)


def contexts(peers: Path, rounds: int) -> None:
    """One prompt grows, so each row prefills only what the row before it did not."""
    row("Context", "Prefill since the last row, ms a token", "Decode, ms a token")
    row(*["---"] * 3)
    prompt, known = random.choices(TOKEN_IDS, k=CONTEXTS[-1]), 0
    with started() as processes:
        url = start_bellpull(processes, peers / SMALL, flags=("-c", CONTEXTS[-1] + 2 * TOKENS))
        for length in CONTEXTS:
            (first,) = replies(url, [prompt[:length]], 1)
            steps = [step_ms(replies(url, [prompt[:length]])) for _ in range(rounds)]
            prefill_ms = 1e3 * (first.ended - first.sent) / (length - known)
            row(f"{length:,}", f"{prefill_ms:.2f}", spread(steps, 1))
            known = length


def streams(peers: Path, rounds: int) -> None:
    row("Streams", *STREAMS)
    row(*["---"] * (len(STREAMS) + 1))
    with started() as processes:
        url = start_bellpull(processes, peers / SMALL, flags=("--batch", STREAMS[-1]))
        rates = [[rate(url, Cell(n, 4, TOKENS)) for n in STREAMS] for _ in range(rounds)]
    row("Tokens/s", *map(spread, zip(*rates, strict=True)))


def long_clients(peers: Path, rounds: int) -> None:
    """Both sets of prompts are cached first, and they share no page."""
    row("`--cache-type`", f"{SHORT} tokens each, tokens/s", f"{LONG:,} tokens each", "Share")
    row(*["---"] * 4)
    sets = [[random.choices(TOKEN_IDS, k=n) for _ in range(CLIENTS)] for n in (SHORT, LONG)]
    for cache_type in ("f16", "q8_0"):
        with started() as processes:
            model = peers / MODEL.format("Q8_0")
            url = start_bellpull(processes, model, flags=("--cache-type", cache_type))
            replies(url, sets[0] + sets[1], 1)
            rates = [
                [1e3 * CLIENTS / step_ms(replies(url, p)) for p in sets] for _ in range(rounds)
            ]
        shares = [long / short for short, long in rates]
        row(f"`{cache_type}`", *map(spread, zip(*rates, strict=True)), spread(shares, 2))


def main() -> None:
    parts = {part.__name__: part for part in (contexts, streams, long_clients)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    parts[args.part](args.peers, args.rounds)


if __name__ == "__main__":
    main()
