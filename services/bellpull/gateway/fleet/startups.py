"""What a gateway knows of the engines that have no model yet."""

from bellpull_schemas.messages import TICK_S, EngineLoading

SILENCE_TICKS = 6
# Longer than Docker's longest pause between restarts, which is a minute.
FAILURE_TICKS = round(90 / TICK_S)


class Startups:
    def __init__(self) -> None:
        self._loading: dict[str, int] = {}  # ticks left, by model
        self._failed: dict[str, tuple[int, str]] = {}  # the same, and the error

    def on_loading(self, engine: EngineLoading) -> None:
        if engine.error:
            self._failed[engine.model] = (FAILURE_TICKS, engine.error)
        else:
            self._loading[engine.model] = SILENCE_TICKS

    def tick(self) -> None:
        self._loading = {model: left - 1 for model, left in self._loading.items() if left > 1}
        self._failed = {
            model: (left - 1, error) for model, (left, error) in self._failed.items() if left > 1
        }

    @property
    def is_loading(self) -> bool:
        """An engine that is restarted with the model that it just failed on does not count."""
        return any(model not in self._failed for model in self._loading)

    @property
    def failure(self) -> str | None:
        """The latest. It may name paths, so it is for the monitor and not for /health."""
        return max(self._failed.values())[1] if self._failed else None
