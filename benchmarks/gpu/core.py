"""Bellpull's core alone, with no server around it."""

import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import SAMPLED, Output, Span, Window, WindowResult
from benchmarks.harness import SAMPLING
from testing.core import Core, add_span, new_window

UNTIMED = 3  # windows, in which buffers grow and graphs are made
AS_THE_SERVER = msgspec.convert(SAMPLING | {"temperature": 0.7, "seed": 1}, Sampling)


def prompts_of(count: int, tokens: int, vocabulary: int) -> list[list[int]]:
    """The first is the same for every count."""
    made: list[list[int]] = (
        np.random.default_rng(0).integers(2, vocabulary, (count, tokens)).tolist()
    )
    return made


class Step(NamedTuple):
    seconds: float
    idle_s: float  # of those, for which the GPU waits for the host
    tokens: tuple[int, ...]  # of the first sequence, at every step


class BareCore:
    def __init__(self, path: Path, kv_tokens: int, threads: int) -> None:
        pools = PoolSizes(pages_for(kv_tokens))
        self._core: Any = Core(path, device="cuda", threads=threads, pools=pools)

    def close(self) -> None:
        self._core.pipeline.close()

    def logits(self, prompt: list[int], chunks: list[int]) -> NDArray[np.float32]:
        found: NDArray[np.float32] = self._core.logits(prompt, chunks)
        return found

    def step(self, prompts: list[list[int]], steps: int) -> Step:
        count, length = len(prompts), len(prompts[0])
        windows = [self._prefill(prompts, steps)]
        for position in range(length, length + steps):
            spans = [Span(index, position, 1) for index in range(count)]
            outputs = [Output(index, index, position + 1) for index in range(count)]
            windows.append(Window(position, tokens=[SAMPLED] * count, spans=spans, outputs=outputs))
        results = self._run(windows)
        seconds = _usual_s(results)
        busy_s = statistics.median(result.timings[-1].cpu for result in results[UNTIMED:])
        return Step(seconds, seconds - busy_s, tuple(result.tokens[0] for result in results))

    def prefill_s(self, prompt: list[int], repeats: int) -> float:
        return _usual_s(self._run([self._prefill([prompt], 0) for _ in range(UNTIMED + repeats)]))

    def _prefill(self, prompts: list[list[int]], steps: int) -> Window:
        window: Window = new_window()
        for index, prompt in enumerate(prompts):
            pages = pages_for(len(prompt) + steps)
            add_span(window, prompt, 0, range(index * pages, (index + 1) * pages))
            window.added[-1].sampling = AS_THE_SERVER
            window.outputs.append(Output(index, len(window.tokens) - 1, len(prompt)))
        return window

    def _run(self, windows: list[Window]) -> list[WindowResult]:
        results: list[WindowResult] = self._core.run(*windows)
        if error := next((result.error for result in results if result.error), None):
            raise RuntimeError(error.message)
        return results


def _usual_s(results: list[WindowResult]) -> float:
    """From the end of one window to the end of the next, so the host's work between them counts."""
    ends = [result.timings[-1].finished for result in results[UNTIMED - 1 :]]
    return statistics.median(later - earlier for earlier, later in pairwise(ends))
