"""The expert cache on granite-3.1-1b-a400m.

python -m benchmarks.experts PEERS [policy] [speed] [limited] [--rounds N]
"""

import argparse
import os
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bellpull import _core
from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.gateway.prompt.model import ParsedCard
from benchmarks.cgroup import memory_limit
from benchmarks.harness import GRANITE, Cell, rate, row, spread, started
from benchmarks.servers import PLAIN, Peer, launch_peer
from testing.api import Api, H, user
from testing.core import Core, add_output, add_span, new_window
from testing.processes import BELLPULL, free_port, is_healthy, wait_for

# The policy's constants were chosen on other questions than these.
QUESTIONS = [
    "Explain how a refrigerator works, step by step.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a lighthouse keeper who finds a letter.",
]
TOKENS = 128
LIMIT_MIB = 1100  # the file has 1,356
CELLS = [Cell(1, 16, 64), Cell(4, 16, 64), Cell(1, 500, 1)]
# Without --no-repack, llama.cpp would hold a copy of all the experts of some types.
PEER = Peer("llama", "-fa on --no-repack")
Trace = NDArray[np.int16]  # [window][layer][expert]


def routing(model: Path, questions: list[str]) -> Trace:
    """Of the decode windows of greedy replies."""
    language = ParsedCard(make_card(gguf_vocabulary(read_gguf(model)), 0))
    core, demands = Core(model), []
    for question in questions:
        tokens, position = (
            language.tokenizer.encode(language.template.render(user(question), {})),
            0,
        )
        for _ in range(TOKENS + 1):
            window = add_span(new_window(), tokens, position, range(64))
            (result,) = core.run(add_output(window, len(tokens) - 1, 0))
            demands += [result.expert_demand] if position else []
            tokens, position = result.tokens, position + len(tokens)
    shape = (-1, len(core.experts.layers), core.experts.per_layer)
    return np.frombuffer(b"".join(demands), np.int16).reshape(shape).copy()


def hit_rate(
    trace: Trace, slots: int, worth: Callable[[int, list[int]], Callable[[int], float]]
) -> float:
    """`worth(step, needed)` ranks the held experts; the lowest goes. A step is one layer."""
    _, layers, experts = trace.shape
    held: set[int] = set()
    hits = 0
    for step, demand in enumerate(trace.reshape(-1, experts)):
        needed = [step % layers * experts + int(e) for e in np.flatnonzero(demand)]
        rank = worth(step, needed)
        hits += len(held.intersection(needed))
        others = sorted(held.difference(needed), key=rank, reverse=True)
        held = {*needed, *others[: slots - len(needed)]}
    return hits / int(trace.sum())


def others(trace: Trace, slots: int) -> list[float]:
    """LRU, frequency decayed by 5% a token, and the optimum that knows the future."""
    _, layers, experts = trace.shape
    last, counts = np.zeros(layers * experts), np.zeros(layers * experts)
    uses = [
        (np.flatnonzero(c) * layers + e // experts).tolist()
        for e, c in enumerate(trace.reshape(len(trace), -1).T)
    ]

    def lru(step: int, needed: list[int]) -> Callable[[int], float]:
        last[needed] = step
        return lambda e: float(last[e])

    def frequency(step: int, needed: list[int]) -> Callable[[int], float]:
        counts[:] *= 0.95 if step % layers == 0 else 1
        counts[needed] += 1
        return lambda e: float(counts[e])

    def optimum(step: int, needed: list[int]) -> Callable[[int], float]:
        return lambda e: (
            -float(uses[e][at]) if (at := bisect_right(uses[e], step)) < len(uses[e]) else -np.inf
        )

    return [hit_rate(trace, slots, worth) for worth in (lru, frequency, optimum)]


def evict(model: Path) -> None:
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(
    processes: Any,
    peers: Path,
    model: Path,
    flags: Sequence[object] | None,
    prefix: Sequence[str] = (),
) -> tuple[Any, str]:
    """Bellpull with these flags, or without any the peer."""
    if flags is None:
        return launch_peer(processes, peers, PEER, model, 4, 4096, prefix)
    url = f"http://127.0.0.1:{(port := free_port())}"
    server = processes.start(
        *prefix, *BELLPULL, "serve", "-m", model, "--port", port, *PLAIN, *flags
    )
    wait_for(lambda: is_healthy(url), "Bellpull")
    return server, url


def anonymous_mib(server: Any) -> int:
    status = Path(f"/proc/{server.popen.pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) >> 10


def policy(peers: Path, rounds: int) -> None:
    trace = routing(peers / GRANITE.format("Q8_0"), QUESTIONS)
    row("Experts held", "Bellpull", "Admitted a token", "LRU", "Decayed frequency", "Optimum")
    for slots in (125, 215, 384):
        own, admitted = _core.replay(trace, slots, 8, 0)
        row(slots, f"{own:.1%}", f"{admitted:.1f}", *(f"{r:.1%}" for r in others(trace, slots)))


def speed(peers: Path, rounds: int) -> None:
    """With the file in the page cache. The servers stay up, and take turns."""
    for kind in ("Q8_0", "Q4_K_M"):
        model = peers / GRANITE.format(kind)
        row(kind, "`--moe-cache-mib 200`", "llama.cpp", "Ratio", "All experts held")
        with started() as processes:
            choices = [("--moe-cache-mib", 200), None, ()]
            servers = [start(processes, peers, model, flags) for flags in choices]
            for _, url in servers:
                rate(url, Cell(4, 100, 16))
            for cell in CELLS:
                turns = [[rate(url, cell) for _, url in servers] for _ in range(rounds)]
                cached, peer, held = zip(*turns, strict=True)
                ratios = [a / b for a, b in zip(cached, peer, strict=True)]
                row(cell, spread(cached), spread(peer), spread(ratios, 2), spread(held))
            cached_mib, peer_mib, held_mib = (anonymous_mib(server) for server, _ in servers)
            row("Anonymous memory, MiB", cached_mib, peer_mib, "", held_mib)


def limited(peers: Path, rounds: int) -> None:
    """With less memory than the file. Each server starts afresh, with the file on the disk."""
    model = peers / GRANITE.format("Q8_0")
    asked = {"messages": user(QUESTIONS[0]), "max_tokens": 32, "temperature": 0}
    found: dict[str, list[tuple[float, float]]] = {"Bellpull": [], "llama.cpp": []}
    for _ in range(rounds):
        for runs, flags in zip(found.values(), [(), None], strict=True):
            evict(model)
            with memory_limit(LIMIT_MIB) as prefix, started() as processes:
                began = time.monotonic()
                api = Api(start(processes, peers, model, flags, prefix)[1])
                start_s = time.monotonic() - began
                runs.append((start_s, api.ask(H, **asked)["timings"]["predicted_per_second"]))
    row(f"In {LIMIT_MIB:,} MiB", "Start-up, s", "Tokens/s")
    for name, runs in found.items():
        row(name, *(spread(each, 1) for each in zip(*runs, strict=True)))


def main() -> None:
    parts = {part.__name__: part for part in (policy, speed, limited)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; give any of {', '.join(parts)}")
    for name in options.parts:
        parts[name](options.peers, options.rounds)


if __name__ == "__main__":
    main()
