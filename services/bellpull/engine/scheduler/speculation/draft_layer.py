"""Drafts by a model's own draft layer (MTP). The last stage makes them at the end of one window,
for the next, so they need no windows of their own and no second model's memory."""

from collections import defaultdict
from dataclasses import dataclass, field

from bellpull.engine.scheduler.batch import Drafts
from bellpull.engine.scheduler.speculation.acceptance import Acceptance
from bellpull.engine.scheduler.speculation.costs import WindowCost
from bellpull.engine.sequence import Sequence


@dataclass(slots=True)
class _Guess:
    acceptance: Acceptance = field(default_factory=Acceptance)
    tokens: list[int] = field(default_factory=list)
    position: int = 0  # of the first of those


class DraftLayer:
    def __init__(self, steps: float, cost: WindowCost, most: int) -> None:
        """One draft takes `steps` of the time of a window with one row."""
        self._steps, self._cost, self._most = steps, cost, most
        self._guesses: defaultdict[Sequence, _Guess] = defaultdict(_Guess)

    def chance_to_beat(self, sequence: Sequence) -> float:
        guess = self._guesses[sequence]
        is_fresh = guess.tokens and guess.position == len(sequence.tokens)
        return guess.acceptance.chance if is_fresh else 0.0

    def propose(self, sequences: list[Sequence]) -> Drafts:
        return {s: tuple(self._guesses[s].tokens) for s in sequences if self.chance_to_beat(s)}

    def depths(self, sequences: list[Sequence], rows: int) -> dict[Sequence, int]:
        """How many drafts to ask of a window that has `rows` sequences."""

        def depth(chances: list[float], rows: int) -> int:
            steps = self._steps * self._cost.steps(len(chances))
            return self._cost.best_depth(chances, rows, steps, self._most)

        chances = {s: self._guesses[s].acceptance.chance for s in sequences}
        chances = {s: chance for s, chance in chances.items() if depth([chance], 1)}
        best = depth(list(chances.values()), rows)
        return dict.fromkeys(chances, best) if best else {}

    def take(self, sequence: Sequence, drafts: list[int]) -> None:
        """Once it has a window's tokens. The last drafts count, whether or not they had rows."""
        guess = self._guesses[sequence]
        guess.acceptance.learn(guess.tokens, sequence.tokens[guess.position :][: len(guess.tokens)])
        guess.tokens, guess.position = drafts, len(sequence.tokens)

    def forget(self, sequence: Sequence) -> None:
        self._guesses.pop(sequence, None)
