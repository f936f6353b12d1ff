"""The executor whose stages are threads of this process, in the C++ core."""

import asyncio
import select
import time
from collections.abc import Callable, Sequence

import numpy as np

from bellpull import _core
from bellpull.engine.executor.base import WarmUp
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.errors import SetupError
from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import (
    Masks,
    NewSequence,
    Output,
    Pool,
    Span,
    TableEdit,
    Window,
    WindowResult,
)

WARM_UP_ROWS = (1, 1, 8, 32)
# With remote stages, the number of groups is chosen by what small windows cost.
SPLIT_WARM_UP_ROWS = (1, 1, 4, 8, 4, 8, 32)
WARM_UP_S = 1.0  # a large model makes do with the first of those windows
# With a long context, a row may cost this many times what it does in the warm-up.
LONG_CONTEXT_FACTOR = 4
# The id of a sequence that lives for one window. The scheduler counts its own from 1.
SCRATCH = 0


def scratch_window(tokens: list[int], pages: list[int]) -> Window:
    """A whole prompt in these pages, for an executor whose pages no scheduler is using."""
    return Window(
        id=0,
        removed=[SCRATCH],
        added=[NewSequence(SCRATCH, tokens, len(tokens), Sampling(temperature=0))],
        edits=[TableEdit(SCRATCH, pool, 0, [0] if pool is Pool.STATES else pages) for pool in Pool],
        tokens=tokens,
        spans=[Span(SCRATCH, 0, len(tokens))],
    )


def _noise(floats: int) -> bytes:
    return np.random.default_rng(0).standard_normal(floats, np.float32).tobytes()


class LocalExecutor:
    def __init__(self, pipeline: _core.Pipeline, has_gpu: bool = False) -> None:
        self._pipeline = pipeline
        self._has_gpu = has_gpu
        self._unseen_row_s = 0.0  # allowed for each row on a GPU, which shows no progress meanwhile
        self._progressed = self.now()
        self._rows_in_flight: list[int] = []  # by window

    def start(self, on_results: Callable[[list[WindowResult]], None]) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._pipeline.fd, lambda: on_results(self._collect()))

    def submit(self, window: Window) -> None:
        self._rows_in_flight.append(len(window.tokens))
        self._pipeline.submit(window)

    def send_masks(self, masks: Masks) -> None:
        self._pipeline.send_masks(masks)

    def _collect(self) -> list[WindowResult]:
        results = self._pipeline.collect()
        del self._rows_in_flight[: len(results)]
        return results

    def run(self, window: Window) -> WindowResult:
        """Waits for the result, without the GIL. For an executor that has not been started."""
        self.submit(window)
        while not (results := self._collect()):
            select.select([self._pipeline.fd], [], [])
        return results[0]

    def warm_up(
        self, vocabulary: int, carried: Sequence[int] = (), sizes: Sequence[int] = WARM_UP_ROWS
    ) -> WarmUp:
        """Times a few windows, as a first baseline for stall reports and for the cost of drafts.

        Without the model's first stage, it needs the widths of the registers that are `carried`.
        """
        timed: WarmUp = []
        deadline = time.monotonic() + WARM_UP_S
        for rows in sizes:
            # Different tokens, or all rows would choose the same experts.
            tokens = [row * vocabulary // rows for row in range(rows)]
            window = scratch_window(tokens, [0] * pages_for(rows))
            window.outputs = [Output(SCRATCH, row, row + 1) for row in range(rows)]
            window.handoffs = [_noise(rows * width) for width in carried]
            result = self.run(window)
            if result.error:
                raise SetupError(f"the model does not run: {result.error.message}")
            timed.append((rows, result.timings))
            if self._has_gpu:
                taken_s = result.timings[-1].finished - result.timings[0].rung
                self._unseen_row_s = LONG_CONTEXT_FACTOR * taken_s / rows
            if time.monotonic() > deadline:
                break
        return timed

    def now(self) -> float:
        return time.monotonic()

    def is_stuck(self) -> bool:
        oldest = self._rows_in_flight[:1]  # a copy, because `run` may be on another thread
        if self._pipeline.take_progress() or not oldest:
            self._progressed = self.now()
            return False
        return self.now() - self._progressed >= self._unseen_row_s * oldest[0]

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipeline.fd)
        self._pipeline.close()
