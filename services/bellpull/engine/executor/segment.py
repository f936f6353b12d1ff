"""Runs one hop of a model that is split over processes: consecutive stages in this one."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from bellpull.engine.executor.base import Executor
from bellpull_schemas.messages import Failure
from bellpull_schemas.stages import Handoff, Visit
from bellpull_schemas.window import Masks, Window, WindowResult


class Segment:
    def __init__(
        self,
        executor: Executor,
        is_last: bool,
        pass_on: Callable[[Handoff], None],
        on_failure: Callable[[Failure], None],
    ) -> None:
        self.executor = executor
        self._is_last = is_last
        self._pass_on = pass_on
        self._on_failure = on_failure
        self._next_serial = 0
        self._sequences: set[int] = set()  # that the core knows of
        # Each window in the core, and when it came. None for one that nobody waits for.
        self._running: deque[tuple[Handoff, float] | None] = deque()
        executor.start(self._take_results)

    @property
    def has_windows(self) -> bool:
        return bool(self._running)

    def start_over(self) -> None:
        """For a new epoch. Lost windows may have removed sequences, so all are forgotten."""
        self._next_serial = 0
        self._running = deque([None] * len(self._running))
        if self._sequences:
            self._running.append(None)
            self.executor.submit(Window(0, removed=sorted(self._sequences)))
            self._sequences.clear()

    def take(self, handoff: Handoff, arrived: float) -> None:
        # A window builds on all before it. After a loss none may run, and the engine starts over.
        if handoff.serial != self._next_serial:
            return
        self._next_serial += 1
        window = handoff.window
        self._sequences.difference_update(window.removed)
        self._sequences.update(added.id for added in window.added)
        self._running.append((handoff, arrived))
        self.executor.submit(window)

    def take_masks(self, masks: Masks) -> None:
        self._sequences.add(masks.sequence)
        self.executor.send_masks(masks)

    def _take_results(self, results: list[WindowResult]) -> None:
        for result in results:
            if (running := self._running.popleft()) is None:
                continue
            if result.error:
                self._on_failure(result.error)
                return
            handoff, arrived = running
            window = Window(result.id) if self._is_last else _after(handoff.window, result)
            visit = Visit(replace(result, handoffs=[]), arrived, self.executor.now())
            visits = [*handoff.visits, visit]
            self._pass_on(replace(handoff, hop=handoff.hop + 1, window=window, visits=visits))


def _after(window: Window, result: WindowResult) -> Window:
    """The window without what these stages have used up, and with their activations."""
    stages = len(result.timings)
    imports = [replace(one, parts=one.parts[stages:]) for one in window.imports]
    return replace(window, imports=imports, embeddings=[], handoffs=result.handoffs)
