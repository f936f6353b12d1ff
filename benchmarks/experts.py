"""The expert cache on granite-3.1-1b-a400m: python -m benchmarks.experts PEERS"""

import os
import re
import sys
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bellpull import _core
from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.gateway.prompt.model import ParsedCard
from benchmarks.harness import GRANITE, row, started
from benchmarks.servers import PLAIN, Peer, launch_peer
from testing.api import Api, H, user
from testing.core import Core, add_output, add_span, new_window

# The policy's constants were chosen on other questions than these.
QUESTIONS = [
    "Explain how a refrigerator works, step by step.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a lighthouse keeper who finds a letter.",
]
TOKENS = 128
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


def small_cache(peers: Path, model: Path) -> None:
    """An evicted file is evicted before the request, and comes back as the request reads it."""
    row("Server", "File's pages", "Tokens/s", "Anonymous, MiB", "Mapped file, MiB", "Prompt, ms")
    for name in ("Bellpull", "llama-server"):
        for is_warm in (False, True):
            with started() as processes:
                prepare = model.read_bytes if is_warm else partial(evict, model)
                prepare()
                if name == "Bellpull":
                    server = processes.bellpull(
                        "serve", "-m", model, "--moe-cache-mib", 200, *PLAIN
                    )
                    url = server.ready()
                else:
                    peer = Peer("llama", "--no-warmup --no-repack")
                    server, url = launch_peer(processes, peers, peer, model, 1, 2048)
                prepare()
                timings = Api(url).ask(H, messages=user(QUESTIONS[0]), max_tokens=64)["timings"]
                status = Path(f"/proc/{server.popen.pid}/status").read_text()
                sizes = (int(kib) >> 10 for kib in re.findall(r"Rss(?:Anon|File):\s+(\d+)", status))
                speed = f"{timings['predicted_per_second']:.1f}"
                row(
                    name,
                    "warm" if is_warm else "evicted",
                    speed,
                    *sizes,
                    f"{timings['prompt_ms']:.0f}",
                )


def main() -> None:
    peers = Path(sys.argv[1])
    model = peers / GRANITE.format("Q8_0")
    trace = routing(model, QUESTIONS)
    row("Experts held", "Bellpull", "LRU", "Decayed frequency", "Optimum")
    for slots in (125, 215, 384):
        row(slots, *(f"{r:.1%}" for r in (_core.replay(trace, slots, 8, 0), *others(trace, slots))))
    small_cache(peers, model)


if __name__ == "__main__":
    main()
