"""Chooses each window's drafts: by prompt lookup where that is likely, else by a draft model or
the model's own draft layer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from bellpull.engine.config import MOST_DRAFTS
from bellpull.engine.executor.base import WarmUp
from bellpull.engine.scheduler.batch import Batch, Drafts
from bellpull.engine.scheduler.planner import ReserveDrafts
from bellpull.engine.scheduler.speculation.costs import WindowCost
from bellpull.engine.scheduler.speculation.draft_layer import DraftLayer
from bellpull.engine.scheduler.speculation.draft_model import DraftModel, LoadedDraft
from bellpull.engine.scheduler.speculation.lookup import PromptLookup
from bellpull.engine.sequence import Sequence
from bellpull_schemas.window import WindowResult

# A draft's chance of being right must be MARGIN times what its row costs, plus LEAST_CHANCE, since
# both the chance and the cost are estimates.
MARGIN = 1.25
LEAST_CHANCE = 0.1


@dataclass(frozen=True)
class Speculation:
    most: int  # drafts for one sequence in one window
    draft: LoadedDraft | None = None
    draft_layer_steps: float = 0.0  # see ModelGraph


class Speculator:
    """The planner's Drafter."""

    def __init__(
        self, settings: Speculation, warm_up: WarmUp, vocabulary: int, wake: Callable[[], None]
    ) -> None:
        self._most = min(settings.most, MOST_DRAFTS)
        self._cost = WindowCost.of(warm_up)
        self._lookups: defaultdict[Sequence, PromptLookup] = defaultdict(PromptLookup)
        self._model = self._layer = None
        if settings.draft:
            self._model = DraftModel(settings.draft, self._cost, self._most, vocabulary, wake)
        elif settings.draft_layer_steps:
            self._layer = DraftLayer(settings.draft_layer_steps, self._cost, self._most)

    def _least_chance(self, rows: int) -> float:
        """The fuller a window, the more a row costs beside the tokens that it gives anyway."""
        return LEAST_CHANCE + MARGIN * self._cost.row_share * rows / self._cost.steps(rows)

    def propose(
        self, sequences: list[Sequence], rows: int, reserve: ReserveDrafts
    ) -> Drafts | None:
        if self._model and self._model.is_drafting_for(sequences):
            return None
        if (least_chance := self._least_chance(rows)) >= 1:
            return {}
        drafts = {s: found for s in sequences if (found := self._look_up(s, least_chance))}
        if self._model:
            made = self._model.propose([s for s in sequences if s not in drafts], rows, reserve)
            if made is None:
                return None
            drafts |= made
        if self._layer:
            drafts |= self._layer.propose([s for s in sequences if s not in drafts])
        return {s: tokens[: reserve(s, len(tokens))] for s, tokens in drafts.items()}

    def wanted_drafts(self, sequences: list[Sequence], rows: int) -> dict[Sequence, int]:
        return self._layer.depths(sequences, rows) if self._layer else {}

    def take_drafts(self, batch: Batch, result: WindowResult) -> None:
        if self._layer:
            for sequence in batch.sequences[: batch.decode_rows]:
                if not sequence.finish:
                    self._layer.take(sequence, result.drafts.get(sequence.id, []))

    def expects_drafts(self, sequences: list[Sequence]) -> bool:
        if (least_chance := self._least_chance(len(sequences))) >= 1:
            return False
        if self._model or self.wanted_drafts(sequences, len(sequences)):
            return True
        return any(self._look_up(s, least_chance) for s in sequences)

    def _look_up(self, sequence: Sequence, least_chance: float) -> tuple[int, ...]:
        lookup = self._lookups[sequence]
        lookup.follow(sequence.tokens)
        if other := self._model or self._layer:
            least_chance = max(least_chance, other.chance_to_beat(sequence))
        return lookup.guess(self._most, least_chance)

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        if other := self._model or self._layer:
            other.forget(sequence)
