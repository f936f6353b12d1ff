"""Which service runs each stage, for traces and stalls."""

from msgspec.structs import replace

from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.telemetry.stalls import Cause
from bellpull_schemas.losses import Loss
from bellpull_schemas.stages import StageOffer


class Places:
    def __init__(self, model: LoadedModel, engine: str) -> None:
        self._remote = model.remote
        self._stages = model.config.stages
        self._engine = engine

    @property
    def remote(self) -> dict[int, StageOffer]:
        """By their number, the stages that are not the engine's own."""
        return self._remote.executor.offers if self._remote else {}

    def link_to(self, stage: int) -> str:
        """`stage` is as in a Link."""
        return f"{self._name(stage - 1)} to {self._name(self._end_of_link(stage))}"

    def with_links_named(self, losses: list[Loss]) -> list[Loss]:
        return [self._named(loss) for loss in losses]

    def _named(self, loss: Loss) -> Loss:
        if loss.cause != Cause.SLOW_LINK or loss.stage is None:
            return loss
        end = self._end_of_link(loss.stage)
        return replace(loss, stage=end if end >= 0 else None, link=self.link_to(loss.stage))

    def _end_of_link(self, stage: int) -> int:
        """After the last stage comes the scheduler, -1, or the first stage if that is with it."""
        if stage < self._stages:
            return stage
        return -1 if 0 in self.remote else 0

    def _name(self, stage: int) -> str:
        offer = self.remote.get(stage)
        part = f"stage {stage}" if stage >= 0 else "the scheduler"
        return f"{part} ({offer.stage if offer else self._engine})"
