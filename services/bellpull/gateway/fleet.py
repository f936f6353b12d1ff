"""The engines and the allocator, as their heartbeats show them to a gateway."""

from bellpull.bus.silence import Silence
from bellpull_schemas.messages import TICK_S, EngineLoading, EngineStatus, Submit, weights_of

SILENCE_TICKS = 6
# A failure to load is remembered for longer than Docker's longest pause between restarts.
FAILURE_TICKS = round(90 / TICK_S)


class FleetStatus:
    def __init__(self) -> None:
        self.engines: dict[str, EngineStatus] = {}
        self.version = 0  # of `engines`
        self.load_error = ""  # the latest; it may name paths, so /health does not show it
        self.loading_waits_for = ""  # what the engine that was last heard loading lacks
        self._live_engines = Silence[str](SILENCE_TICKS)
        self._allocator = Silence[None](SILENCE_TICKS)
        self._loading = Silence[str](SILENCE_TICKS)  # these two hold models
        self._failed = Silence[str](FAILURE_TICKS)

    def on_engine(self, status: EngineStatus) -> bool:
        """Returns whether anything has changed."""
        self._live_engines.heard(status.engine)
        if is_news := self.engines.get(status.engine) != status:
            self.engines[status.engine] = status
            self.version += 1
        return is_news

    def on_allocator(self) -> None:
        self._allocator.heard(None)

    def on_loading(self, engine: EngineLoading) -> None:
        (self._failed if engine.error else self._loading).heard(engine.model)
        self.load_error = engine.error or self.load_error
        self.loading_waits_for = engine.waits_for

    def tick(self) -> None:
        self._allocator.tick()
        self._loading.tick()
        if self._failed.tick() and not list(self._failed):
            self.load_error = ""
        for engine in self._live_engines.tick():
            del self.engines[engine]
            self.version += 1

    @property
    def has_allocator(self) -> bool:
        return None in self._allocator

    @property
    def is_loading(self) -> bool:
        """An engine that is restarted with the model that it just failed on does not count."""
        return any(model not in self._failed for model in self._loading)

    def serving(self, model: str, token_ids: str, or_draining: bool = False) -> list[EngineStatus]:
        own = (s for s in self.engines.values() if s.model == model and s.token_ids == token_ids)
        return [s for s in own if not s.halted and (or_draining or not s.draining)]

    def lost_stage(self, model: str | None = None) -> str | None:
        """Describes an engine that is running but lacks a stage, of this model or of any."""
        lacking = (s for s in self.engines.values() if s.waits_for and model in (None, s.model))
        said = (f"the engine has lost a stage, and waits for {s.waits_for}" for s in lacking)
        return next(said, None)

    def missing_engine(self, submit: Submit) -> str | None:
        """Describes the engine that these sequences need, if there is none."""
        wanted = f"engine for {submit.model!r}"
        # A draining engine still takes what is bound to its weights.
        if not (engines := self.serving(submit.model, submit.token_ids, bool(submit.weights))):
            return wanted
        if submit.weights:
            wanted += f" with the weights {submit.weights}"
            if not (engines := [s for s in engines if weights_of(s.fingerprint) == submit.weights]):
                return wanted
        if all(status.longest < submit.room for status in engines):
            return f"{wanted} that has room for {submit.room} tokens"
        return None
