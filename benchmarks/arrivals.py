"""Requests of mixed lengths that arrive at random: python -m benchmarks.arrivals PEERS

Every server gets the same lengths at the same times, whether or not it has kept up.
"""

import argparse
import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bellpull.cli.bench import StreamTiming, Workload, time_stream
from bellpull.cli.client import ApiClient
from benchmarks.harness import HEADLINE, NO_END, SAMPLING, row, started
from benchmarks.servers import OURS, Peer, start_bellpull, start_peer

PROMPT_TOKENS = (32, 32, 32, 32, 64, 64, 128, 128, 256, 1000)
REPLY_TOKENS = (16, 32, 64)
# A batch of 32 rows trades a peer's prompt rate for shorter gaps, as Bellpull does by itself.
PEERS = [
    Peer("llama", "-fa on"),
    Peer("llama", "-fa on -b 32"),
    Peer("ik", "-rtr -fa off"),  # with -fa on, it aborts when it decodes this model
    Peer("ik", "-rtr -fa off -b 32"),
    Peer("openvino", "--batched-tokens 256"),
    Peer("openvino", "--batched-tokens 32"),
]
SLOT_TOKENS = 1280


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    tokens: int


def schedule(seed: int, seconds: float) -> list[Arrival]:
    """Times that are each uniform make a Poisson process with a known count."""
    draw = random.Random(seed)
    return [Arrival(draw.uniform(0, seconds), n, draw.choice(REPLY_TOKENS)) for n in PROMPT_TOKENS]


def play(url: str, arrivals: list[Arrival]) -> list[StreamTiming]:
    def client(arrival: Arrival) -> StreamTiming:
        workload = Workload(None, arrival.prompt_tokens, arrival.tokens, True, SAMPLING | NO_END)
        time.sleep(arrival.at_s)
        stream = time_stream(ApiClient(url, None), workload, threading.Barrier(1))
        if stream.tokens != arrival.tokens:
            raise RuntimeError(f"{url} gave {stream.tokens} of {arrival.tokens} tokens")
        return stream

    with ThreadPoolExecutor(len(arrivals)) as pool:
        return list(pool.map(client, arrivals))


def print_row(name: str, streams: list[StreamTiming]) -> None:
    firsts = np.percentile([s.arrivals[0] - s.sent for s in streams], [50, 100])
    gaps = np.percentile([b - a for s in streams for a, b in pairwise(s.arrivals)], [50, 99])
    whole = np.mean([s.ended - s.sent for s in streams])
    row(name, *(f"{s:.2f}" for s in firsts), *(f"{1e3 * s:,.0f}" for s in gaps), f"{whole:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--model", default=HEADLINE, help="the name of a file in PEERS/gguf")
    parser.add_argument("--seconds", type=float, default=40, help="over which a round's arrive")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, slots = args.peers / f"gguf/{args.model}.gguf", len(PROMPT_TOKENS)
    streams = defaultdict[str, list[StreamTiming]](list)
    for seed in range(args.rounds):
        arrivals = schedule(seed, args.seconds)
        with started() as processes:
            streams[OURS] += play(start_bellpull(processes, model), arrivals)
        for peer in PEERS:
            with started() as processes:
                url = start_peer(processes, args.peers, peer, model, slots, slots * SLOT_TOKENS)
                streams[str(peer)] += play(url, arrivals)
    row(
        "", "Median first token, s", "Slowest", "Median gap, ms", "99th percentile", "Mean reply, s"
    )
    row(*["---"] * 6)
    for name, own in streams.items():
        print_row(name, own)


if __name__ == "__main__":
    main()
