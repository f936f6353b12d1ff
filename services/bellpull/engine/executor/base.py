"""What an engine needs of anything that runs its windows."""

from collections.abc import Callable
from typing import Protocol

from bellpull_schemas.window import Masks, StageTiming, Window, WindowResult

# For each window that was run at start-up, its number of rows and its timings.
WarmUp = list[tuple[int, list[StageTiming]]]


class Executor(Protocol):
    def start(self, on_results: Callable[[list[WindowResult]], None]) -> None:
        """Results come on the event loop, in the order in which their windows were submitted."""

    def submit(self, window: Window) -> None: ...

    def send_masks(self, masks: Masks) -> None: ...

    def now(self) -> float:
        """The clock of the results' timings."""

    def is_stuck(self) -> bool:
        """Whether it has windows, and has done no work on them since it was last asked."""

    def close(self) -> None: ...
