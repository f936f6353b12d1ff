"""What sharing a server costs one user: python -m benchmarks.latency PEERS"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from bellpull.cli.bench import TOKEN_IDS, WORDS
from benchmarks.harness import MODEL, SAMPLING, Cell, measure, rate, row, spread, started
from benchmarks.servers import start_bellpull
from testing.api import Api, C, H, user

STORY = {"messages": user("Tell a long story."), "ignore_eos": True, "temperature": 0.7, **SAMPLING}


class Figure(NamedTuple):
    name: str
    digits: int
    values: list[float]


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def eight_replies(api: Api) -> float:
    one, eight = (seconds_of(partial(api.ask, H, **STORY, max_tokens=64, n=n)) for n in (1, 8))
    return eight / one


def second_client(api: Api) -> float:
    one, two = (measure(api.url, Cell(n, 16, 64))[1].client_tokens_per_s or 0 for n in (1, 2))
    return one / two


def gap_during_prefill(api: Api) -> float:
    """With `logprobs` every token gets an event, even one that has no text."""
    chat = api.stream(H, **STORY, max_tokens=2000, logprobs=True).wait_for_events(10)
    first = len(chat.times) - 1
    api.ask(C, prompt=random.choices(TOKEN_IDS, k=4000), max_tokens=1)
    chat.wait_for_events(2).leave()
    return 1e3 * float(max(later - earlier for earlier, later in pairwise(chat.times[first:])))


def second_turn(api: Api) -> float:
    messages = user(" ".join(random.choices(WORDS.split(), k=1940)))
    cold = seconds_of(partial(api.chat, messages, max_tokens=1))
    reply = api.chat(messages, max_tokens=32, ignore_eos=True)
    messages += [{"role": "assistant", "content": reply}, *user("And which word came most often?")]
    return 100 * seconds_of(partial(api.chat, messages, max_tokens=1)) / cold


def figures(peers: Path, rounds: int) -> list[Figure]:
    model = peers / MODEL.format("Q8_0")
    with started() as processes:
        api = Api(start_bellpull(processes, model))
        on_nats = start_bellpull(processes, model, bus="nats")

        def three_processes(api: Api) -> float:
            urls = random.sample([api.url, on_nats], 2)
            rates = {url: rate(url, Cell(8, 16, 64)) for url in urls}
            return 100 * rates[on_nats] / rates[api.url]

        # Each with its decimal digits, and a factor on the rounds: quick ones are the noisiest.
        parts = [
            ("Latency of `n: 8`, as a multiple of `n: 1`", eight_replies, 2, 3),
            ("Decode step with 2 clients, as a multiple of 1 client's", second_client, 2, 3),
            ("Longest gap in a stream during a 4,000-token prefill, ms", gap_during_prefill, 0, 1),
            ("Time to first token in turn two of 2,000 tokens, % of uncached", second_turn, 1, 1),
            ("Throughput on NATS at 8 clients, % of one process's", three_processes, 0, 5),
        ]
        return [
            Figure(name, digits, [work(api) for _ in range(rounds * factor)])
            for name, work, digits, factor in parts
        ]


def print_figures(measured: list[Figure]) -> None:
    row("", "Measured")
    row("---", "---")
    for name, digits, values in measured:
        row(name, spread(values, digits))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_figures(figures(args.peers, args.rounds))
