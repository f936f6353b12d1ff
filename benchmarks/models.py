"""A chat beside the work of the other models in its process: python -m benchmarks.models"""

import argparse
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.harness import row, spread, started
from benchmarks.neighbours import STORY
from benchmarks.servers import PLAIN
from benchmarks.vectors import EMBEDDERS, LOADS, downloaded, embed, made_up
from testing.api import Api, H
from testing.processes import wait_for

CHAT, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
TEXTS = 10_000


def beside(api: Api, work: Callable[[], object]) -> list[float]:
    """The chat's tokens a second, its gaps, and the seconds that the work took."""
    chat = api.stream(H, model="chat", **STORY).wait_for_events(3)
    first, began = len(chat.times) - 1, time.monotonic()
    work()
    seconds = time.monotonic() - began
    chat.wait_for_events(1).leave()
    gaps = np.array([1e3 * (later - earlier) for earlier, later in pairwise(chat.times[first:])])
    # An event of a fast stream may carry several tokens.
    choices = (event["choices"][0] for event in chat.events[first + 1 :])
    tokens = sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"])
    return [1e3 * tokens / gaps.sum(), float(np.percentile(gaps, 99)), gaps.max(), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with started() as processes:
        (folder := Path(processes.folder, "models")).mkdir()
        for name, repo in (("chat", CHAT), ("twin", CHAT), ("large", LARGE), ("e", EMBEDDERS[0])):
            (folder / name).symlink_to(downloaded(repo))
        api = Api(processes.stack("memory", ("--models-dir", folder, "--quantize", "q8_0", *PLAIN)))
        texts = made_up(TEXTS, *LOADS["sentences"][1:])
        for name in ("twin", "e"):
            api.ask("/models/load", model=name)

        def load_and_unload() -> None:
            api.ask("/models/load", model="large")
            api.ask("/models/unload", model="large")
            wait_for(lambda: not api.metric("bellpull_model_bytes", model="large"))

        loads: dict[str, Callable[[], object]] = {
            "Nothing": lambda: time.sleep(4),
            f"{TEXTS:,} sentences in one request": lambda: embed(api, texts, model="e"),
            "200 tokens from another model": lambda: api.chat(
                **STORY, model="twin", max_tokens=200
            ),
            "Loading and unloading SmolLM2-1.7B": load_and_unload,
        }
        figures = ("Its tokens/s", "99th percentile gap, ms", "Longest gap, ms", "Work, s")
        row("A chat beside", *figures, "Work alone, s")
        row(*["---"] * 6)
        for name, work in loads.items():
            results = []
            for _ in range(rounds):
                began = time.monotonic()
                work()
                alone_s = time.monotonic() - began
                results.append([*beside(api, work), alone_s])
            row(
                name,
                *(spread(r, 1 if n > 2 else 0) for n, r in enumerate(zip(*results, strict=True))),
            )


if __name__ == "__main__":
    main()
