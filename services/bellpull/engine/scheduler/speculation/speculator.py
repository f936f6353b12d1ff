"""Chooses each window's drafts: from the text itself where that is likely, else by a model."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from bellpull.engine.config import MOST_DRAFTS
from bellpull.engine.executor.local import WarmUp
from bellpull.engine.scheduler.scheduler import Drafts, Room
from bellpull.engine.scheduler.speculation.costs import Cost
from bellpull.engine.scheduler.speculation.draft_model import Draft, DraftModel
from bellpull.engine.scheduler.speculation.lookup import Lookup
from bellpull.engine.sequence import Sequence

# A row must promise this many times what it costs, and this much besides: both are estimates.
MARGIN = 1.25
LEAST_CHANCE = 0.1


@dataclass(frozen=True)
class Speculation:
    most: int  # drafts for one sequence in one window
    draft: Draft | None = None


class Speculator:
    def __init__(
        self, settings: Speculation, warm_up: WarmUp, vocabulary: int, on_news: Callable[[], None]
    ) -> None:
        self._most = min(settings.most, MOST_DRAFTS)
        self._cost = Cost.of(warm_up)
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._model = None
        if settings.draft:
            self._model = DraftModel(settings.draft, self._cost, self._most, vocabulary, on_news)

    def guess(self, decoders: list[Sequence], room: Room) -> Drafts | None:
        if self._model and self._model.is_drafting_for(decoders):
            return None
        # The fuller a window, the more a row costs beside the tokens that it gives anyway.
        rows = len(decoders)
        least_chance = LEAST_CHANCE + MARGIN * self._cost.row_share * rows / self._cost.steps(rows)
        if least_chance >= 1:
            return {}
        eager = [s for s in decoders if not s.spare and len(s.tokens) >= s.masks_first_until]
        drafts = {s: found for s in eager if (found := self._look_up(s, least_chance))}
        if self._model:
            made = self._model.guess([s for s in eager if s not in drafts], rows, room)
            if made is None:
                return None
            drafts |= made
        return {s: tokens[: room(s, len(tokens))] for s, tokens in drafts.items()}

    def _look_up(self, sequence: Sequence, least_chance: float) -> tuple[int, ...]:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup()
        lookup.follow(sequence.tokens)
        if self._model:
            least_chance = max(least_chance, self._model.chance_to_beat(sequence))
        return lookup.guess(self._most, least_chance)

    def close(self) -> None:
        if self._model:
            self._model.close()
