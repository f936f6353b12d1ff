"""What Python costs between two decode windows: python -m benchmarks.scheduler

A real engine runs over a paced stage. With slow windows it plans each after the last one's result,
and with quick ones it plans ahead. The figures are medians, in milliseconds.
"""

import asyncio
import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import uvloop

from bellpull import _testing
from bellpull.bus.base import Ticker
from bellpull.bus.memory import MemoryBus
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull.engine.service import Engine
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import Window, WindowResult
from benchmarks.harness import row
from testing.paced_model import WORDS, paced_model

SLOW_MS, QUICK_MS = 60, 4
WINDOWS = 64


class Stopwatch:
    """Wraps an executor, and notes the times of windows in which all sequences decode."""

    def __init__(self, executor: Any, sequences: int) -> None:
        self._executor, self._sequences = executor, sequences
        self._decoding: set[int] = set()
        self._submitted = 0.0
        self.results: list[WindowResult] = []
        self.until_submit_s: list[float] = []
        self.whole_step_s: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def submit(self, window: Window) -> None:
        self._executor.submit(window)
        self._submitted = time.monotonic()
        if len(window.tokens) == len(window.outputs) == self._sequences:
            self._decoding.add(window.id)

    def start(self, step: Callable[[list[WindowResult]], None]) -> None:
        def timed(results: list[WindowResult]) -> None:
            step(results)
            if results and results[-1].id in self._decoding:
                finished = results[-1].timings[-1].finished
                self.results += results
                self.until_submit_s.append(self._submitted - finished)
                self.whole_step_s.append(time.monotonic() - finished)

        self._executor.start(timed)


async def run(sequences: int, context: int, window_ms: int) -> Stopwatch:
    bus, pace, rng = MemoryBus(), _testing.Pace(), random.Random(0)
    model = paced_model(SchedulerConfig(sequences, window_tokens=1 << 16), [pace])
    pace.set(window_ms * 1_000_000)
    watch, engine = Stopwatch(model.executor, sequences), Engine(bus, Tracing("engine"))
    # Drafts are on, as they are by default, but these random prompts give none.
    engine.serve(replace(model, executor=watch, speculation=Speculation(8)))
    heartbeat = Ticker(lambda: bus.publish(subjects.FROM_GATEWAYS, m.Heartbeat("gateway")))
    gc.freeze()  # as the server does
    for n in range(sequences):
        prompt, attempt = rng.choices(range(WORDS), k=context), m.Attempt(n, 0, [], context)
        sampling = Sampling(seed=n, repeat_penalty=1.1, frequency_penalty=0.1)
        submit = m.Submit("gateway", f"r{n}", "", "", "", prompt, [], 2000, sampling, [attempt])
        bus.publish(subjects.engine(engine.id), m.Placement(submit, [m.Booking(n, 0)]))
    while len(watch.results) < WINDOWS:
        await asyncio.sleep(0.1)
    heartbeat.stop()
    engine.close()
    return watch


def median_ms(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:.2f}"


def main() -> None:
    row("Sequences", "Context", f"Idle at {QUICK_MS} ms", "Result to next window", "Whole step")
    for sequences, context in ((1, 64), (16, 64), (64, 64), (256, 64), (256, 6000)):
        slow, quick = (uvloop.run(run(sequences, context, ms)) for ms in (SLOW_MS, QUICK_MS))
        idle_s = [b.timings[0].answered - a.timings[0].finished for a, b in pairwise(quick.results)]
        row(sequences, context, *map(median_ms, (idle_s, slow.until_submit_s, slow.whole_step_s)))


if __name__ == "__main__":
    main()
